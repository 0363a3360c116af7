# Build from the repository's root. For CUDA: --build-arg TORCH=cu130
FROM python:3.15-slim

ARG TORCH=cpu
RUN pip install --no-cache-dir torch torchvision --index-url "https://download.pytorch.org/whl/${TORCH}"

COPY pyproject.toml README.md label_config.xml /source/
COPY ls_backend /source/ls_backend
COPY wsmial_core /source/wsmial_core
RUN pip install --no-cache-dir /source && rm -r /source

RUN useradd --uid 1001 --create-home wsmial && install -d -o wsmial -m 700 /data
USER wsmial
ENV WSMIAL_HOME=/data/home HF_HOME=/data/hub XDG_CACHE_HOME=/data/cache
WORKDIR /data
VOLUME /data
EXPOSE 9090
HEALTHCHECK --interval=10s --start-period=30s \
  CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9090/health', timeout=5)"]
ENTRYPOINT ["wsmial"]
CMD ["serve", "--host", "0.0.0.0"]
