"""A photo is identified by its content. File names, tasks and uploads only refer to it."""

import base64
import csv
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Event

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from PIL import Image

from ls_backend.datasets.loader import LabelSource
from ls_backend.export.pipeline import build_export
from ls_backend.i18n import ENGLISH
from ls_backend.project.importer import Importer
from ls_backend.project.photo_cache import STORAGE_CHECK_INTERVAL_SECONDS
from ls_backend.project.state import ProjectDirectory
from ls_backend.project.watcher import DirectoryScanner
from ls_backend.studio.transport import StudioUnavailableError
from tests.support.payloads import make_choice_result
from tests.support.photo_files import upload_photos
from tests.support.polling import TIMEOUT_SECONDS
from tests.support.projects import LiveProject
from tests.support.servers import forward_request
from wsmial_core.photos.folder import compute_file_key, list_photos

NAMES = ["a.jpg", "b.jpg", "ward/a.jpg"]
FIXED_NAME = "fixed.jpg"
EXAMPLE_COUNT = int(os.environ.get("WSMIAL_TEST_EXAMPLES", "3"))


def export_project(project):
    return build_export(project.backend.settings, project.id, ENGLISH)


def list_rows(project):
    return [(row.file, row.label, row.patient) for row in export_project(project).rows]


def write_table(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("file", "label", "patient"), *rows])
    return path


class PhotoDirectoryMachine(RuleBasedStateMachine):
    """Changes a photo directory, and compares the export with a model. A photo is its seed.

    The photo with the seed n belongs to the patient "P<n>". One class has all labels, so that no
    time is spent on training, and a misplaced label shows on a photo that should have none.
    """

    def __init__(self, backend, dataset, directory):
        super().__init__()
        self.backend, self.directory = backend, directory / "photos"
        self.sources = list(dataset.files.values())
        self.seeds_by_key = {key: index for index, key in enumerate(dataset.keys.values())}
        self.new_seeds, self.table_numbers = count(), count()
        self.seeds_by_name, self.names_by_seed = {}, {}
        self.labeled_seeds, self.deleted_seeds, self.tables = set(), set(), []

    @initialize()
    def set_up_project(self):
        for name in (FIXED_NAME, *NAMES[:2]):
            self._write_file(name, next(self.new_seeds))
        self.project = self.backend.run_setup(self.directory)
        self._create_scanner()
        self.import_new_table(excluded_name=FIXED_NAME)

    def teardown(self):
        self.backend.run_cli("disconnect", "--project", self.project.id)
        self.project.api.delete(f"{self.project.api_path}/")

    operations = st.tuples(
        st.sampled_from(["rename", "write", "duplicate", "delete"]),
        st.permutations(NAMES).map(lambda names: names[:2]),
    )

    @rule(
        operations=st.lists(operations, min_size=1, max_size=3),
        import_method=st.sampled_from(["scan", "restart", "new table", "earlier table"]),
        index=st.integers(0, 11),
    )
    def change_files(self, operations, import_method, index):
        """Add, replace, rename, move, duplicate or delete files, and then import the directory."""
        for operation, (name, other_name) in operations:
            if operation == "write" or name not in self.seeds_by_name:
                self._write_file(name, next(self.new_seeds))
            elif operation == "duplicate":
                self._write_file(other_name, self.seeds_by_name[name])
            elif operation == "rename":
                (self.directory / name).replace(self.directory / other_name)
                self.seeds_by_name[other_name] = self.seeds_by_name.pop(name)
            else:
                (self.directory / name).unlink()
                del self.seeds_by_name[name]
        if import_method == "new table":
            self.import_new_table(excluded_name=NAMES[index % len(NAMES)])
            return
        if import_method == "scan":
            self.scanner.import_stable_files()
            assert not self.scanner.import_stable_files()
        elif import_method == "restart":
            self.backend.stop()
            self.backend.start()
            self._run_setup()
            self._create_scanner()
        else:
            self._run_setup("--labels", self.tables[index % len(self.tables)])
        self._check_export()

    @rule(index=st.integers(0, 11), should_delete=st.booleans())
    def change_tasks(self, index, should_delete):
        """Delete a photo's tasks, or add a second task for its upload."""
        tasks = self.project.list_tasks()
        if not tasks:
            return
        url = tasks[index % len(tasks)]["data"]["image"]
        if should_delete:
            for task in (task for task in tasks if task["data"]["image"] == url):
                self.project.api.delete(f"/api/tasks/{task['id']}/")
            self.deleted_seeds |= {seed for key, seed in self.seeds_by_key.items() if key in url}
        else:
            self.project.api.post(f"{self.project.api_path}/import", [{"image": url}])
        self._check_export()

    def import_new_table(self, excluded_name):
        seeds = {name: seed for name, seed in self.seeds_by_name.items() if name != excluded_name}
        rows = [(name, "marked", f"P{seed}") for name, seed in seeds.items()]
        self.tables.append(write_table(self._get_table_path(), *rows))
        self._run_setup("--labels", self.tables[-1])
        self.labeled_seeds.update(seeds.values())
        self._check_export()

    def _get_table_path(self):
        return self.directory.with_name(f"{next(self.table_numbers)}.csv")

    def _write_file(self, name, seed):
        (self.directory / "ward").mkdir(parents=True, exist_ok=True)
        shutil.copy(self.sources[seed], self.directory / name)
        self.seeds_by_name[name] = seed

    def _create_scanner(self):
        arguments = self.backend.settings, self.project.id, self.directory
        self.scanner = DirectoryScanner(*arguments, notify=pytest.fail)

    def _run_setup(self, *options):
        assert self.backend.run_setup(self.directory, *options).id == self.project.id

    def _check_export(self):
        export, rows_by_seed = export_project(self.project), {}
        for row in export.rows:
            rows_by_seed.setdefault(self.seeds_by_key[row.photo_key], []).append(row)
        present_seeds = set(self.seeds_by_name.values())
        for seed in present_seeds:
            names = [name for name, other_seed in self.seeds_by_name.items() if other_seed == seed]
            self.names_by_seed[seed] = sorted(names)
        assert rows_by_seed.keys() == self.names_by_seed.keys() - self.deleted_seeds
        for seed, rows in rows_by_seed.items():
            names = sorted(row.file for row in rows)
            if seed in present_seeds:
                assert names == self.names_by_seed[seed]
            else:  # It keeps those of its last names that no other photo has taken, or else one.
                assert len(set(names)) == len(names)
                assert set(names) <= set(self.names_by_seed[seed])
            expected = ("marked", f"P{seed}") if seed in self.labeled_seeds else (None, None)
            for row in rows:
                assert (row.label, row.patient) == expected
                if self.seeds_by_name.get(row.file, seed) != seed:
                    assert "this is the earlier photo" in row.note
        if any(row.label for row in export.rows):
            self.tables.append(self._get_table_path())
            self.tables[-1].write_bytes(export.files["labels.csv"])


def test_export__follows_each_photo_through_any_sequence_of_changes(
    backend, synthetic_dataset, tmp_path_factory
):
    @hypothesis.seed(20)
    def create_machine():
        return PhotoDirectoryMachine(backend, synthetic_dataset, tmp_path_factory.mktemp("study"))

    # So few random sequences can miss an operation, so this one has them all.
    first, second, nested = NAMES
    machine = create_machine()
    machine.set_up_project()
    machine.change_files([("rename", (first, nested)), ("write", (first, second))], "scan", 0)
    machine.change_tasks(1, should_delete=False)
    machine.change_files([("write", (second, first))], "earlier table", 0)
    machine.change_files([("duplicate", (nested, first))], "new table", 1)
    machine.change_tasks(4, should_delete=True)
    machine.change_files([("delete", (nested, first)), ("rename", (second, nested))], "restart", 0)
    machine.change_files([("write", (first, second))], "earlier table", 1)
    machine.teardown()

    machine_settings = settings(
        max_examples=EXAMPLE_COUNT,
        stateful_step_count=5,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(create_machine, settings=machine_settings)


def test_read_labels__follows_an_exported_photo_after_its_name_is_reused(
    backend, photo_factory, tmp_path
):
    directory = photo_factory("a.jpg", seed=0).parent
    photo_factory("b.jpg", seed=1)
    table = write_table(tmp_path / "table.csv", ("a.jpg", 1, "P0"), ("b.jpg", 0, "P1"))
    project = backend.run_setup(directory, "--labels", table)
    (directory / "a.jpg").rename(directory / "c.jpg")
    photo_factory("a.jpg", seed=2)
    files = export_project(project).files
    studio_export = project.api.get(f"{project.api_path}/export", exportType="JSON")
    files = {**files, "studio.json": json.dumps(studio_export).encode()}
    photo_factory("b.jpg", seed=3)

    for name in ("labels.csv", "labels.xlsx", "coco.json", "studio.json"):
        (tmp_path / name).write_bytes(files[name])
        label_set = LabelSource(tmp_path / name).read_labels(list_photos(directory))
        assert label_set.labels == {"c.jpg": True}, name
        assert any("now have other content: b.jpg" in note for note in label_set.notes), name

    result = backend.run_cli("setup", directory, "--project", project.id, "--labels", table)
    assert "rows stay with the earlier photos: a.jpg, b.jpg" in result.stderr
    assert list_rows(project) == [
        ("c.jpg", "marked", "P0"),
        ("b.jpg", "unmarked", "P1"),
        ("a.jpg", None, None),
        ("b.jpg", None, None),
    ]


def test_setup__refuses_a_name_that_two_photos_share_until_it_names_the_task(
    backend, project_id, photo_factory, tmp_path
):
    project = LiveProject(backend, project_id)
    for photo_seed in (0, 1):
        upload_photos(project, [photo_factory("a.jpg", seed=photo_seed)])
    first_id = project.list_tasks()[0]["id"]
    table = write_table(tmp_path / "table.csv", ("a.jpg", 1, "P0"))
    arguments = "setup", "--project", project_id, "--backend-url", backend.url, "--labels", table

    assert f"any of a.jpg (task {first_id})" in backend.run_cli(*arguments, check=False).stderr

    write_table(table, (f"a.jpg (task {first_id})", 1, "P0"))
    backend.run_cli(*arguments)
    assert list_rows(project) == [("a.jpg", "marked", "P0"), ("a.jpg", None, None)]


def test_setup__gives_a_new_study_at_a_used_path_its_own_project(backend, photo_factory, tmp_path):
    def write_study(first_seed):
        photo_factory("0.jpg", seed=first_seed)
        return photo_factory("1.jpg", seed=first_seed + 1).parent

    first_project = backend.run_setup(directory := write_study(0))
    second_project = backend.run_setup(write_study(2))
    assert second_project.id != first_project.id

    write_study(0)
    result = backend.run_cli(
        *("setup", directory, "--backend-url", backend.url, "--json"),
        WSMIAL_HOME=tmp_path / "new-home",
    )
    assert json.loads(result.stdout)["project"] == first_project.id

    archive = shutil.copytree(directory, tmp_path / "archive")
    (archive / "0.jpg").rename(archive / "renamed.jpg")
    assert backend.run_setup(write_study(2)).id == second_project.id
    assert backend.run_setup(archive).id == first_project.id
    assert len(first_project.list_tasks()) == len(second_project.list_tasks()) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems reject the GBK name")
def test_setup__imports_unusual_names_formats_and_urls(
    backend, synthetic_dataset, photo_factory, tmp_path
):
    sources = list(synthetic_dataset.files.values())
    directory = photo_factory(os.fsdecode("舌象.jpg".encode("gbk")), seed=0).parent
    image = Image.open(sources[1])
    image.save(directory / "camera.HIF", "HEIF")
    image.save(directory / "a.mpo", save_all=True, append_images=[image])
    image.save(directory / "pages.tif", save_all=True, append_images=[image])
    (directory / "no-end.jpg").write_bytes(sources[2].read_bytes()[:-2])
    (directory / "scan.dcm").write_bytes(bytes(128) + b"DICM")
    (table := tmp_path / "patients.csv").write_text("file,patient\n舌象.jpg,007", encoding="utf-8")

    result = backend.run_cli(
        "setup", directory, "--backend-url", backend.url, "--labels", table, "--json"
    )

    assert "format: scan.dcm." in result.stderr
    assert "is read: pages.tif." in result.stderr
    project = LiveProject(backend, json.loads(result.stdout)["project"])
    data_url = f"data:image/jpeg;base64,{base64.b64encode(sources[3].read_bytes()).decode()}"
    project.api.post(f"{project.api_path}/import", [{"image": data_url}])
    export = export_project(project)
    *rows, embedded_row = export.rows
    assert all(row.size for row in export.rows)
    assert {row.file: row.photo_key for row in rows} == {
        name: compute_file_key(path) for name, path in list_photos(directory).items()
    }
    assert {row.file: row.patient for row in rows if row.patient} == {"舌象.jpg": "007"}
    assert len(rows) == 5
    assert len(embedded_row.file) < 20
    converted_keys = {compute_file_key(directory / name) for name in ("camera.HIF", "pages.tif")}
    assert set(export.snapshot.evidence.original_keys.values()) == converted_keys


def test_worker__reads_an_overwritten_photo_and_leaves_its_answer_with_the_earlier_one(
    studio, backend, synthetic_dataset, photo_factory
):
    def list_photo_rows():
        return [(row.file[-5:], row.photo_key, row.label) for row in export_project(project).rows]

    keys = list(synthetic_dataset.keys.values())
    directory = photo_factory("a.jpg", seed=0).parent
    photo_factory("b.jpg", seed=1)
    project = backend.run_setup()
    fields = {"project": project.id, "path": str(directory), "use_blob_urls": True}
    storage = studio.api.post("/api/storages/localfiles/", fields)
    studio.api.post(f"/api/storages/localfiles/{storage['id']}/sync", {})
    task = project.list_tasks()[0]
    project.submit(task, make_choice_result(True))
    project.wait_until_idle(1, photos_read=2)

    photo_factory("a.jpg", seed=2)
    backend.clock.advance(STORAGE_CHECK_INTERVAL_SECONDS)
    project.wait_until_idle(0, photos_read=2)
    photo_factory("b.jpg", seed=3)
    expected = [("a.jpg", keys[0], "marked"), ("a.jpg", keys[2], None), ("b.jpg", keys[3], None)]
    assert list_photo_rows() == expected

    shutil.rmtree(project.directory / "cache")
    assert list_photo_rows() == expected

    project.update_label(task, marked=False)
    assert ("a.jpg", keys[2], "unmarked") in list_photo_rows()


@pytest.fixture
def directory(client, project_id, tmp_path):
    return ProjectDirectory.from_project(tmp_path / "home", client.get_project(project_id))


@pytest.fixture
def importer(client, directory, schema):
    return Importer(client, directory, schema, notify=pytest.fail)


@pytest.fixture
def photos(photo_factory):
    return {name: photo_factory(name, seed=index) for index, name in enumerate(NAMES)}


def is_task_import(request):
    return (
        request.command == "POST" and b'"file"' in request.body[:300] and b"{" in request.body[:2]
    )


def list_imported_names(client, project_id):
    return [task["data"].get("file") for task in client.list_tasks(project_id)]


def test_add_patients__is_not_lost_during_a_concurrent_import(
    client, proxy, directory, schema, importer, photos
):
    importer.add_photos({"a.jpg": photos["a.jpg"]})
    other_importer = Importer(client, directory, schema, notify=pytest.fail)
    catalog, is_uploading, may_continue = other_importer.build_catalog({}), Event(), Event()

    def pause_upload(request):
        if request.command == "POST":
            is_uploading.set()
            may_continue.wait(TIMEOUT_SECONDS)

    proxy.intercept = pause_upload
    with ThreadPoolExecutor(3) as executor:
        first_import = executor.submit(importer.add_photos, photos)
        assert is_uploading.wait(TIMEOUT_SECONDS)
        update = executor.submit(other_importer.add_patients, {"a.jpg": "P0"}, None, catalog)
        second_import = executor.submit(other_importer.add_photos, photos)
        may_continue.set()

    assert (first_import.result(), update.result(), second_import.result()) == (2, None, 0)
    record = directory.read_import_record()
    assert record.files.keys() == photos.keys()
    assert record.get_patient(record.files["a.jpg"], []) == "P0"


def test_add_photos__reuses_or_deletes_only_the_uploads_of_an_interrupted_import(
    studio, client, proxy, project_id, importer, photos, photo_factory
):
    photos["deleted.jpg"] = photo_factory("deleted.jpg", seed=5)
    importer.add_photos({"deleted.jpg": photos["deleted.jpg"]})
    studio.api.delete(f"/api/tasks/{client.list_tasks(project_id)[0]['id']}/")
    client.upload_files(project_id, {f"{'f' * 32}.jpg": b"A user's upload."})
    earlier_paths = client.list_uploads(project_id).keys()
    proxy.intercept = lambda request: is_task_import(request) and (502, {}, b"")
    for _ in range(2):
        with pytest.raises(StudioUnavailableError):
            importer.add_photos(photos)
    orphan_paths = client.list_uploads(project_id).keys() - earlier_paths
    assert len(orphan_paths) == 3

    proxy.intercept = lambda _: None
    del photos["b.jpg"]
    assert importer.add_photos(photos) == 2

    tasks = client.list_tasks(project_id)
    task_paths = {task["data"]["image"].removeprefix("/data/") for task in tasks}
    assert task_paths < orphan_paths
    assert client.list_uploads(project_id).keys() == earlier_paths | task_paths


def test_add_photos__keeps_a_task_deleted_although_its_import_was_not_confirmed(
    studio, client, proxy, project_id, importer, photos
):
    proxy.intercept = lambda request: (
        is_task_import(request) and forward_request(request, studio.url) and (502, {}, b"")
    )
    with pytest.raises(StudioUnavailableError):
        importer.add_photos(photos)
    proxy.intercept = lambda _: None
    studio.api.delete(f"/api/tasks/{client.list_tasks(project_id)[0]['id']}/")

    assert [importer.add_photos(photos) for _ in range(2)] == [0, 0]
    assert list_imported_names(client, project_id) == NAMES[1:]


def test_add_photos__deletes_the_surplus_uploads_of_an_earlier_release(
    client, project_id, directory, importer, photos
):
    importer.add_photos(photos)
    files, expected = directory.read_import_record().files, client.list_uploads(project_id)
    client.upload_files(project_id, {f"{files['a.jpg']}.jpg": photos["a.jpg"].read_bytes()})
    directory.import_file.write_text(json.dumps({"format": 3, "files": files}))

    assert importer.add_photos(photos) == 0
    assert client.list_uploads(project_id) == expected
