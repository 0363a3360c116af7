import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings

# Set before PyTorch loads: a worker's threads must not spin while other workers have the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

lazy import torch

lazy from ls_backend.label_config.defaults import build_default_config
lazy from ls_backend.project import state
lazy from ls_backend.studio.launcher import Login
lazy from tests.support.backends import BackendProcess, InProcessBackend
lazy from tests.support.cli import build_environment
lazy from tests.support.features import build_memoized_extractor, create_feature_store
lazy from tests.support.releases import FIRST_RELEASE, extract_release
lazy from tests.support.seeded_cli import AUDIT_SEED, FEATURES_VARIABLE, SHORT_PRESET
lazy from tests.support.servers import find_free_port
lazy from tests.support.studio import StudioServer
lazy from wsmial_core.features.hardware import READER_THREAD_COUNT
lazy from wsmial_core.features.reader import Reader
lazy from wsmial_core.library import add_files, labels_by_key
lazy from wsmial_core.model_files import save_model
lazy from wsmial_core.photos.folder import list_photos
lazy from wsmial_core.photos.label_table import read_labels
lazy from wsmial_core.photos.synthetic import write_synthetic_dataset
lazy from wsmial_core.round import Evidence, run_round
lazy from wsmial_core.settings import PRESETS
lazy from wsmial_core.storage import read_document, write_document

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

# The headless shell has the same engine, and takes half the CPU time to open Label Studio's editor.
BROWSER_NAMES = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"
# The first three files need different shared directories, so no worker starts by waiting for a
# lock. The short tests come last, so that the workers finish together.
TEST_ORDER = (
    "tests/core/test_real_photos.py",
    "tests/e2e/test_installed.py",
    "tests/e2e/",
    "tests/integration/",
    "tests/core/",
    "",
)
# This runs in the first release, and so uses its names.
EXTRACT_FEATURES_SCRIPT = """
import os, sys
from pathlib import Path
from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
from wsmial_core.library import add_files
cache, *photos = map(Path, sys.argv[1:])
weights = os.environ.get("WSMIAL_WEIGHTS")
store = FeatureStore(cache, Reader("dinov2", Path(weights) if weights else None))
list(add_files(store, {path.name: path for path in photos}))
"""


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*map(item.nodeid.startswith, TEST_ORDER)].index(True))


@pytest.fixture(scope="session", autouse=True)
def thread_count(worker_id):
    """Give each xdist worker one PyTorch thread, which takes a quarter less CPU time per refit."""
    # Reading still uses every core, since other workers may be waiting for the shared features.
    if worker_id != "master" and READER_THREAD_COUNT > 1:
        torch.set_num_threads(1)


@pytest.fixture
def short_training(monkeypatch):
    """Shorten the default preset's refit."""
    monkeypatch.setitem(PRESETS, "default", SHORT_PRESET)


@pytest.fixture(scope="session")
def shared_directory_factory(tmp_path_factory, worker_id):
    """Return a function that has `fill(directory)` run once for all workers of this run."""
    base = tmp_path_factory.getbasetemp()
    default_root = (base if worker_id == "master" else base.parent) / "shared"
    root = Path(os.environ.get("WSMIAL_TEST_CACHE") or default_root)
    root.mkdir(parents=True, exist_ok=True)

    def get_shared_directory(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                fill(staging_directory := tmp_path_factory.mktemp("staging"))
                shutil.move(staging_directory, root / name)
        return root / name

    return get_shared_directory


@pytest.fixture(scope="session")
def synthetic_dataset(shared_directory_factory, tmp_path_factory):
    """120 synthetic tongues with their features. The photo `drawn-0007.jpg` has the seed 7."""

    def generate_and_read(directory):
        write_synthetic_dataset(directory / "photos", 120)
        store = create_feature_store(directory / "home/cache")
        list(add_files(store, list_photos(directory / "photos")))

    shared_directory = shared_directory_factory("synthetic", generate_and_read)
    root = shutil.copytree(shared_directory, tmp_path_factory.mktemp("synthetic") / "copy")
    table, files = root / "photos/labels.csv", list_photos(root / "photos")
    store = create_feature_store(root / "home/cache")
    keys, labels_by_name = dict(add_files(store, files)), read_labels(table, files)
    return SimpleNamespace(
        directory=root / "photos",
        home=root / "home",
        table=table,
        files=files,
        store=store,
        keys=keys,
        labels_by_name=labels_by_name,
        labels=labels_by_key(labels_by_name, keys),
    )


@pytest.fixture(scope="session")
def first_release_features(shared_directory_factory, synthetic_dataset, tmp_path_factory):
    """The directory in which the first release has cached the first 56 synthetic tongues."""

    def extract_features(cache):
        photos = list(synthetic_dataset.files.values())[:56]
        subprocess.run(
            [sys.executable, "-c", EXTRACT_FEATURES_SCRIPT, cache, *photos],
            cwd=extract_release(tmp_path_factory.mktemp("release"), FIRST_RELEASE),
            env=build_environment({}),
            check=True,
        )

    (directory,) = shared_directory_factory("first-release-features", extract_features).iterdir()
    return directory


@pytest.fixture(scope="session")
def trained_model(synthetic_dataset, tmp_path_factory):
    """A model of the first 80 synthetic tongues."""
    labels = synthetic_dataset.labels
    evidence = Evidence(list(labels), dict(list(labels.items())[:80]))
    result = run_round(synthetic_dataset.store, evidence, PRESETS["default"], count=10)
    directory = tmp_path_factory.mktemp("model")
    save_model(result.model, directory)
    return SimpleNamespace(evidence=evidence, round=result, model=result.model, directory=directory)


@pytest.fixture(scope="session")
def real_photo_directory():
    directory = os.environ.get("WSMIAL_TEST_PHOTOS")
    if not directory:
        pytest.skip("set WSMIAL_TEST_PHOTOS to a directory with tongues/ and frames/")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def real_dataset(shared_directory_factory, real_photo_directory):
    """Every fourth real tongue, with its label and features."""
    all_files = list_photos(real_photo_directory / "tongues/images")
    files = dict(list(all_files.items())[::4])
    cache = shared_directory_factory(
        "real", lambda directory: list(add_files(create_feature_store(directory), files))
    )
    store = create_feature_store(cache)
    return SimpleNamespace(
        files=files,
        store=store,
        keys=dict(add_files(store, files)),
        labels_by_name=read_labels(real_photo_directory / "tongues/labels.csv", all_files),
    )


@pytest.fixture(scope="session")
def studio_template(shared_directory_factory):
    """An empty, migrated Label Studio database and its login. Migrating one takes a minute."""

    def migrate(directory):
        with StudioServer(directory / "data") as server:
            server.offset_ids()
            server.back_up_database(directory / "empty.sqlite3")
        write_document(directory / "login.json", server.login)

    directory = shared_directory_factory("studio", migrate)
    login = read_document(directory / "login.json", Login)
    return SimpleNamespace(database=directory / "empty.sqlite3", login=login)


@pytest.fixture(scope="session")
def studio_factory(studio_template, tmp_path_factory):
    """Return a function that creates an empty Label Studio, which is not started yet."""

    def create_studio(directory=None, **extra_settings):
        login = studio_template.login.model_copy(update={"port": find_free_port()})
        server = StudioServer(
            directory or tmp_path_factory.mktemp("studio"), login, **extra_settings
        )
        server.restore_database(studio_template.database)
        return server

    return create_studio


@pytest.fixture(scope="session")
def session_studio(studio_factory, tmp_path_factory):
    with studio_factory(
        LOCAL_FILES_SERVING_ENABLED="true",
        LOCAL_FILES_DOCUMENT_ROOT=str(tmp_path_factory.getbasetemp()),
    ) as server:
        yield server


@pytest.fixture
def studio(session_studio, studio_template):
    """The shared Label Studio, emptied. Its ids, and so the audit sample, repeat in every run."""
    session_studio.reset(studio_template.database)
    return session_studio


@pytest.fixture
def up_studio(studio_factory, tmp_path):
    """The Label Studio that `wsmial up` will run. Its directory's parent is the home directory."""
    (home := tmp_path / "home").mkdir()
    server = studio_factory(home / "label-studio")
    login = server.login.model_copy(update={"backend_port": find_free_port()})
    write_document(home / "login.json", login)
    return server


@pytest.fixture
def feature_directories(synthetic_dataset, short_training, monkeypatch):
    """Make backends reuse the features in these directories, train briefly, and seed the audit."""
    directories = [synthetic_dataset.store.directory]
    monkeypatch.setattr(Reader, "extract_features", build_memoized_extractor(directories))
    monkeypatch.setenv(FEATURES_VARIABLE, str(directories[0]))
    monkeypatch.setattr(state, "generate_audit_seed", lambda: AUDIT_SEED)
    return directories


@pytest.fixture
def backend(studio, feature_directories, tmp_path_factory):
    """A backend in this process, with the default settings."""
    with InProcessBackend(studio, tmp_path_factory.mktemp("backend") / "home") as backend:
        yield backend


@pytest.fixture
def backend_process(studio, feature_directories, tmp_path_factory):
    """A backend in a subprocess, with the default settings."""
    with BackendProcess(studio, tmp_path_factory.mktemp("backend") / "home") as backend:
        yield backend


@pytest.fixture
def project_factory(synthetic_dataset, feature_directories, tmp_path):
    """Return a function that sets up a project of the first synthetic tongues."""

    def create_project(backend, *options, photo_count=60, label_count=0, config=None, **fields):
        fields = {"title": "Synthetic tongues", **fields}
        fields["label_config"] = config or build_default_config()
        project_id = backend.studio.api.post("/api/projects/", fields)["id"]
        (directory := tmp_path / f"photos-{project_id}").mkdir()
        names = list(synthetic_dataset.files)[:photo_count]
        for name in names:
            shutil.copy(synthetic_dataset.files[name], directory)
        if label_count:
            labels = synthetic_dataset.labels_by_name
            rows = [f"{name},{int(labels[name])}" for name in names[:label_count]]
            (directory / "labels.csv").write_text("\n".join(["file,label", *rows]))
            options = ("--labels", directory / "labels.csv", *options)
        project = backend.run_setup(directory, "--project", project_id, *options)
        project.photo_directory = directory
        project.wait_until_idle(label_count, photos_read=photo_count)
        return project

    return create_project


@pytest.fixture(scope="session")
def browser():
    candidates = map(shutil.which, BROWSER_NAMES)
    path = os.environ.get("WSMIAL_TEST_BROWSER") or next(filter(None, candidates), None)
    if not path:
        pytest.skip("no browser: install Chromium, or set WSMIAL_TEST_BROWSER to its path")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # The browser may reach nothing but the tests' own servers.
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(
            executable_path=path, args=[loopback_only, "--disable-gpu"]
        )
