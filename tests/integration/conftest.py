import shutil
from contextlib import ExitStack

import pytest

from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.mapping import ChoiceMapping
from ls_backend.label_config.schema import parse_schema
from ls_backend.studio.client import StudioClient
from tests.support.backends import InProcessBackend
from tests.support.servers import forward_request, run_http_server
from wsmial_core.features.store import FeatureStore


@pytest.fixture
def proxy(studio):
    """A proxy to Label Studio that records `requests`. Set `intercept` to inject a fault.

    `intercept(request)` returns a response, or None to have the request forwarded.
    """

    def handle_request(request):
        return server.intercept(request) or forward_request(request, studio.url)

    with run_http_server(handle_request) as server:
        server.intercept = lambda _: None
        yield server


@pytest.fixture
def client(studio, proxy):
    """The backend's client, whose requests pass through `proxy`."""
    return StudioClient(proxy.url, studio.login.token)


@pytest.fixture
def backend_factory(studio, feature_directories, tmp_path_factory):
    """Return a function that starts a backend in this process, with the given variables."""
    with ExitStack() as stack:

        def start_backend(**environment):
            home = tmp_path_factory.mktemp("backend") / "home"
            return stack.enter_context(InProcessBackend(studio, home, **environment))

        yield start_backend


@pytest.fixture
def proxied_backend(proxy, backend_factory):
    """A backend whose requests pass through `proxy`."""
    return backend_factory(LABEL_STUDIO_URL=proxy.url)


@pytest.fixture
def project_id(studio):
    """The id of a project that has the default label config, no task and no backend."""
    fields = {"title": "Unconnected", "label_config": build_default_config()}
    return studio.api.post("/api/projects/", fields)["id"]


@pytest.fixture
def schema():
    return parse_schema(build_default_config(), ChoiceMapping())


@pytest.fixture
def task_factory(studio, project_id):
    """Return a function that adds tasks without photos to the project, and returns their ids."""

    def create_tasks(count):
        tasks = [{"image": f"/data/upload/{index}.jpg"} for index in range(count)]
        path = f"/api/projects/{project_id}/import?return_task_ids=true"
        return studio.api.post(path, tasks)["task_ids"]

    return create_tasks


@pytest.fixture
def photo_factory(synthetic_dataset, tmp_path):
    """Return a function that copies a synthetic tongue to `name` in `tmp_path / "photos"`."""

    def copy_photo(name, *, seed):
        path = tmp_path / "photos" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(synthetic_dataset.files[f"drawn-{seed:04}.jpg"], path)

    return copy_photo


@pytest.fixture
def read_duration_setter(monkeypatch):
    """Return a function that makes each photo take `seconds` to read, on a fake clock."""
    add_photos = FeatureStore.add_photos

    def set_read_duration(clock, *, seconds):
        def add_photos_slowly(store, sources):
            for name, read_source in sources.items():
                clock.advance(seconds)
                yield from add_photos(store, {name: read_source})

        monkeypatch.setattr(FeatureStore, "add_photos", add_photos_slowly)

    return set_read_duration
