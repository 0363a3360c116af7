"""The homes, projects and documented interfaces of earlier releases work with today's code."""

import inspect
import ipaddress
import itertools
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch

from ls_backend.label_config.defaults import build_default_config
from ls_backend.studio.records import MODEL_VERSION
from tests.support.backends import BackendProcess, InProcessBackend
from tests.support.browsing import (
    assert_choice_selected,
    assert_editor_fits_viewport,
    open_logged_in_page,
    open_task,
)
from tests.support.cli import build_environment, read_exported_rows
from tests.support.features import copy_cached_features
from tests.support.payloads import make_choice_result
from tests.support.photo_files import copy_photos
from tests.support.polling import wait_until
from tests.support.projects import LiveProject
from tests.support.releases import (
    FIRST_RELEASE,
    REPOSITORY,
    SECOND_RELEASE,
    THIRD_RELEASE,
    extract_release,
    replace_source,
)
from wsmial_core.features.reader import Reader
from wsmial_core.model_files import load_model
from wsmial_core.query.audit import draw_audit_sample
from wsmial_core.storage import read_cache_file, write_cache_file

STORED_MODELS = REPOSITORY / "tests/stored"
# It differs from the seed of today's backends in tests, so that a regenerated seed is noticed.
RELEASE_AUDIT_SEED = "earlier-release"
THIRD_RELEASE_CACHE_NAME = "dinov2-280-20-310-240-8-2-7-True-1"
ORIGINAL_SETTINGS = {
    "sampling": "Uniform sampling",
    "show_collab_predictions": False,
    "evaluate_predictions_automatically": True,
}
# This runs in the first release, and so uses its names.
FINE_TUNE_SCRIPT = """
import json, sys
from pathlib import Path
from wsmial_core import deep, model_files, round, settings
from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
directory, labels = Path(sys.argv[1]), json.loads(sys.argv[2])
store, preset = FeatureStore(directory / "cache", Reader("dinov2")), settings.PRESETS["default"]
preset = preset.but(deep=preset.deep.but(min_steps=2, max_steps=2, batch=2))
deep.can_tune = deep.is_better = lambda *_: True
labels = dict(list(labels.items())[:16])  # The network takes 0.5 s to score each photo.
evidence = round.Evidence(list(labels), labels)
model = deep.deepen(store, evidence, preset, round.run_round(store, evidence, preset)).model
model_files.save_model(model, directory / "model")
"""


def create_release_backend(studio, directory, commit, audit_seed=RELEASE_AUDIT_SEED):
    """Create a backend that runs the release `commit` with a fixed audit seed."""
    # A poll would repair the webhook that `train_once_on_exit` deactivates.
    backend = BackendProcess(studio, directory / "home", WSMIAL_POLL_SECONDS=3600)
    backend.source = extract_release(directory / "release", commit)
    module = backend.source / "ls_backend/project/state.py"
    replace_source(module, "secrets.token_hex(8)", repr(audit_seed))
    return backend


def create_upgraded_backend(release_backend):
    """Create today's backend with the home and the URL of `release_backend`."""
    backend = InProcessBackend(release_backend.studio, release_backend.home)
    backend.port, backend.url = release_backend.port, release_backend.url
    backend.http = release_backend.http
    return backend


def run_setup_with_features(backend, feature_directory, photo_directory, *options):
    """Set up the home's first project, and fill its cache as soon as its directory exists."""
    with ThreadPoolExecutor() as pool:
        setup = pool.submit(backend.run_setup, photo_directory, *options)
        wait_until(lambda: setup.done() or any(backend.home.glob("projects/*-*")), interval=0.02)
        for project_directory in backend.home.glob("projects/*-*"):
            copy_cached_features(feature_directory, project_directory, photo_directory.iterdir())
        return setup.result()


@contextmanager
def train_once_on_exit(project):
    """Withhold the webhook's events, so that a release does not run a round for each Submit."""
    path = f"/api/webhooks/{project.get_webhook()['id']}/"
    project.api.patch(path, {"is_active": False})
    yield
    project.api.patch(path, {"is_active": True})
    project.start_training()


def reuse_first_recipe_features(monkeypatch, dataset, feature_directory):
    """Take the features of the first recipe from `feature_directory`, instead of its backbone."""
    keys_by_crop = {dataset.store.load(key).jpeg: key for key in dataset.keys.values()}

    def load_features(_, photo, _data):
        path = feature_directory / f"{keys_by_crop[photo.jpeg]}.features"
        tensors = safetensors.torch.load(read_cache_file(path))
        return replace(
            photo, cell_indices=tensors["cells"], codes=tensors["codes"], scale=tensors["scale"]
        )

    monkeypatch.setattr(Reader, "recompute_features", load_features)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.usefixtures("feature_directories")
def test_upgrade__preserves_a_home_of_the_first_release(
    studio, synthetic_dataset, first_release_features, monkeypatch, tmp_path
):
    reuse_first_recipe_features(monkeypatch, synthetic_dataset, first_release_features)
    photo_directory, labels = copy_photos(synthetic_dataset, tmp_path / "photos", 56), {}
    with create_release_backend(studio, tmp_path, FIRST_RELEASE) as release_backend:
        project = run_setup_with_features(
            release_backend,
            first_release_features,
            photo_directory,
            *("--model", STORED_MODELS / "model-1"),
        )
        # This release has predictions only for the queue head, so each batch must fit in that.
        for label_count in range(0, 40, 8):
            project.wait_until_idle(label_count, photos_read=56)
            with train_once_on_exit(project):
                for _ in range(8):
                    task = project.get_next_task()
                    name, prefill = task["data"]["file"], task["predictions"][0]["result"]
                    marked = synthetic_dataset.labels_by_name[name]
                    boxes = prefill[2:] if marked else []
                    project.submit(task, make_choice_result(marked) + boxes)
                    labels[synthetic_dataset.keys[name]] = marked
        old_status = project.wait_until_idle(40)
        late_annotator = studio.sign_up_annotator("late")
        open_task_json = project.get_next_task(late_annotator)
    subprocess.run(
        [sys.executable, "-c", FINE_TUNE_SCRIPT, project.directory, json.dumps(labels)],
        cwd=release_backend.source,
        env=build_environment({"OMP_NUM_THREADS": 1}),
        check=True,
    )
    old_predictions, old_state = project.list_predictions(), project.read_state()
    assert any(prefill["boxes"] for prefill in old_state["shown"].values())

    project.backend = backend = create_upgraded_backend(release_backend)
    with backend:
        assert backend.run_setup(photo_directory).id == project.id
        counts = {name: old_status[name] for name in ("labels", "prefilled", "accepted")}
        project.wait_until_idle(40, **counts)
        details, state = studio.api.get_project(project.id), project.read_state()
        assert details["model_version"] == MODEL_VERSION
        assert "not a confidence" not in details["description"] + details["expert_instruction"]
        assert state["audit_seed"] == old_state["audit_seed"] == RELEASE_AUDIT_SEED
        for annotation_id, prefill in old_state["shown"].items():
            assert prefill.items() <= state["shown"][annotation_id].items()
        old_task_ids = {prediction["task"] for prediction in old_predictions}
        old_audit_ids = old_task_ids - {
            prediction["task"] for prediction in old_predictions if prediction["result"]
        }
        audit_ids = {
            prediction["task"] for prediction in project.get_ranking() if not prediction["result"]
        }
        assert set() < audit_ids & old_task_ids <= old_audit_ids
        assert len(project.list_tasks()) == 56
        project.assert_one_prediction_per_task()

        old_ids = {prediction["id"] for prediction in old_predictions}
        assert old_ids < {prediction["id"] for prediction in project.list_predictions()}
        annotation = project.submit(open_task_json, make_choice_result(True), late_annotator)
        project.wait_until_idle(41)
        displayed_prefill = project.read_state()["shown"][str(annotation["id"])]
        was_prefilled = bool(open_task_json["predictions"][0]["result"])
        assert (displayed_prefill["marked"] is not None) == was_prefilled
        assert (project.directory / "starting-model/model.json").exists()

    # If the initial model is the better one, it serves in place of the fine-tuned network.
    shutil.rmtree(project.directory / "starting-model")
    backend.clock.advance(86400)
    with backend:
        assert project.wait_until_idle(41)["last_round"]["deep"]
        assert studio.api.get_project(project.id)["total_predictions_number"] == 56


@pytest.mark.usefixtures("feature_directories")
def test_upgrade__switches_an_english_project_of_the_second_release_to_chinese(
    browser, studio, synthetic_dataset, first_release_features, tmp_path
):
    labels_by_name = synthetic_dataset.labels_by_name
    photo_directory = copy_photos(synthetic_dataset, tmp_path / "舌象", 36)
    with create_release_backend(studio, tmp_path, SECOND_RELEASE) as release_backend:
        project = run_setup_with_features(release_backend, first_release_features, photo_directory)
        annotated_tasks = project.list_tasks()[:30]
        with train_once_on_exit(project):
            for task in annotated_tasks:
                project.submit(task, make_choice_result(labels_by_name[task["data"]["file"]]))
        old_status = project.wait_until_idle(30, photos_read=36, prefilling=True)

    def list_annotations():
        return [
            (annotation["result"], annotation["updated_at"])
            for task in annotated_tasks
            for annotation in studio.api.get(f"/api/tasks/{task['id']}/annotations/")
        ]

    old_annotations = list_annotations()
    project.backend = backend = create_upgraded_backend(release_backend)
    with backend, open_logged_in_page(browser, studio, locale="zh-CN") as page:
        backend.process_events(project)
        assert "What counts" in studio.api.get_project(project.id)["expert_instruction"]
        result = backend.run_cli("setup", "--project", project.id, "--language", "zh")
        assert "已就绪" in result.stdout
        backend.run_setup(photo_directory)  # Without --language, the project stays in Chinese.
        project.wait_until_idle(
            30, title="齿痕舌标注：舌象", unreadable_answers=[], labels=old_status["labels"]
        )
        assert list_annotations() == old_annotations

        # Label Studio's settings page sends this request when it saves a label config.
        label_config = studio.api.get_project(project.id)["label_config"]
        studio.api.post(f"{project.api_path}/validate/", {"label_config": label_config})
        frame_task = annotated_tasks[4]  # A whole camera frame, whose width limits its size.
        open_task(page, project, frame_task["id"])
        marked = labels_by_name[frame_task["data"]["file"]]
        assert_choice_selected(page, "有齿痕" if marked else "无齿痕")
        assert_editor_fits_viewport(page)

        task = project.get_next_task()
        assert task["predictions"]
        project.submit(task, make_choice_result(False))
        project.wait_until_idle(31, prefilling=True, unreadable_answers=[])


def predict_next_task_id(studio):
    """Import a task into an unrelated project, and return the id that the next import will use."""
    project_id = studio.api.post("/api/projects/", {"title": "Unrelated"})["id"]
    path = f"/api/projects/{project_id}/import?return_task_ids=true"
    return studio.api.post(path, [{"text": "placeholder"}])["task_ids"][0] + 1


def copy_initial_model(directory):
    """Copy the third release's stored model, as if it had been trained on other photos.

    The photos that an initial model was trained on do not count toward the learning curve.
    """
    manifest = shutil.copytree(STORED_MODELS / "model-3", directory) / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"trained_on": ["0" * 32]}))
    return directory


def find_audit_seed(task_ids, min_sample_size):
    seeds = map(str, itertools.count())
    return next(seed for seed in seeds if len(draw_audit_sample(task_ids, seed)) >= min_sample_size)


def create_unconnected_project(backend, title):
    fields = {"title": title, "label_config": build_default_config(), **ORIGINAL_SETTINGS}
    return LiveProject(backend, backend.studio.api.post("/api/projects/", fields)["id"])


def assert_disconnected(project):
    assert project.api.get("/api/ml/", project=project.id) == []
    assert project.api.get("/api/webhooks/", project=project.id) == []
    details = project.api.get_project(project.id)
    assert {name: details[name] for name in ORIGINAL_SETTINGS} == ORIGINAL_SETTINGS
    assert not details["model_version"]
    assert project.get_status() is None


@pytest.fixture
def third_release_features(synthetic_dataset, monkeypatch, tmp_path):
    """A cache for the third release's recipe, whose two views repeat today's color view.

    The recipes share their backbone and grid, and reading the photos again would take minutes.
    """

    def repeat_color_view(photo):
        return replace(photo, codes=photo.codes[[0, 0]])

    monkeypatch.setattr(
        Reader, "recompute_features", lambda _, photo, _data: repeat_color_view(photo)
    )
    directory = tmp_path / THIRD_RELEASE_CACHE_NAME
    for key in synthetic_dataset.keys.values():
        photo = repeat_color_view(synthetic_dataset.store.load(key))
        write_cache_file(directory / f"{key}.features", photo.to_bytes())
    return directory


@pytest.mark.usefixtures("feature_directories")
def test_upgrade__preserves_a_home_of_the_third_release(
    studio, synthetic_dataset, third_release_features, tmp_path
):
    labels_by_name, names = synthetic_dataset.labels_by_name, list(synthetic_dataset.files)
    photo_directory = copy_photos(synthetic_dataset, tmp_path / "photos", 120)
    # The first 10 photos have imported labels, and two of them with different labels one patient.
    patients = {name: f"P{index}" for index, name in enumerate(names[:10])}
    patients[next(name for name in names if labels_by_name[name] != labels_by_name[names[0]])] = (
        "P0"
    )
    rows = [f"{name},{int(labels_by_name[name])},{patient}" for name, patient in patients.items()]
    (table := tmp_path / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    initial_model = copy_initial_model(tmp_path / "initial-model")
    # The learning curve starts at 30 audit labels, so the seed must sample that many tasks.
    first_task_id = predict_next_task_id(studio)
    unlabeled_ids = range(first_task_id + 10, first_task_id + 120)
    audit_seed = find_audit_seed(unlabeled_ids, min_sample_size=30)

    with create_release_backend(studio, tmp_path, THIRD_RELEASE, audit_seed) as release_backend:
        project = create_unconnected_project(release_backend, "Connected")
        run_setup_with_features(
            release_backend,
            third_release_features,
            photo_directory,
            *("--project", project.id, "--labels", table, "--model", initial_model),
        )
        project.wait_until_idle(10, photos_read=120)
        tasks_by_id = {task["id"]: task for task in project.list_tasks()}
        audit_ids = draw_audit_sample(unlabeled_ids, audit_seed)
        with train_once_on_exit(project):
            for task in map(tasks_by_id.get, audit_ids):
                project.submit(task, make_choice_result(labels_by_name[task["data"]["file"]]))
        project.wait_until_idle(10 + len(audit_ids))
        for _ in range(6):
            project.annotate_next_task(labels_by_name)
        old_status = project.wait_until_idle(label_count := 16 + len(audit_ids))

        disconnected_project = create_unconnected_project(release_backend, "Disconnected")
        release_backend.run_setup("--project", disconnected_project.id)
        release_backend.run_cli("disconnect", "--project", disconnected_project.id)
    old_state, old_ranking = project.read_state(), project.get_ranking()
    old_initial_model = read_files(project.directory / "starting-model")
    assert old_status["prefilled"] == 6
    assert len(old_status["curve"]) > 1
    assert "Patient P0 has conflicting answers." in str(old_status["second_look"])

    backend = create_upgraded_backend(release_backend)
    project.backend = disconnected_project.backend = backend
    stored_status = json.loads(backend.run_cli("status", "--json").stdout)
    expected_status = old_status | {"overwritten_answers": []}
    assert stored_status == {"running": False, "projects": [expected_status]}
    assert f"Project {project.id}: Connected" in backend.run_cli("status").stdout

    with backend:
        assert list(backend.service.workers) == [project.id]
        counts = {name: old_status[name] for name in ("labels", "prefilled", "accepted")}
        status = project.wait_until_idle(label_count, last_error=None, prefilling=True, **counts)
        state = project.read_state()
        assert state["audit_seed"] == old_state["audit_seed"] == audit_seed
        assert state["shown"] == old_state["shown"]
        # The last point is that of the current labels, which the first round computes again.
        assert status["curve"][:-1] == old_status["curve"][:-1]
        assert status["curve"][-1]["labels"] == label_count
        ranking = project.get_ranking()
        assert {entry["id"] for entry in ranking} == {entry["id"] for entry in old_ranking}
        assert not any(entry["result"] for entry in ranking if entry["task"] in audit_ids)

        assert "Patient P0 has conflicting answers." in str(status["second_look"])
        backend.run_cli("export", "--out", tmp_path / "export")
        rows = read_exported_rows(tmp_path / "export")
        assert {name: row["patient"] for name, row in rows.items() if row["patient"]} == patients

        # An event for the disconnected project starts a worker, which must leave it unchanged.
        backend.service.notify(disconnected_project.id, "PROJECT_UPDATED")
        backend.run_cycle(disconnected_project.id)
        assert_disconnected(disconnected_project)

        # Without labels, only the initial model can prefill.
        action_path = f"/api/dm/actions?id=delete_tasks_annotations&project={project.id}"
        studio.api.post(action_path, {"selectedItems": {"all": True, "excluded": []}})
        project.wait_until_idle(0, prefilling=True, last_error=None)
        assert read_files(project.directory / "starting-model") == old_initial_model

        backend.run_cli("disconnect")
        assert_disconnected(project)


@pytest.fixture(scope="module")
def released_docs(tmp_path_factory):
    """The pages of the third release's docs/, by file name."""
    directory = extract_release(tmp_path_factory.mktemp("release"), THIRD_RELEASE) / "docs"
    return {path.name: path.read_text("utf-8") for path in directory.glob("*.md")}


def list_code_blocks(markdown, language):
    return re.findall(rf"^```{language}\n(.*?)^```", markdown, flags=re.DOTALL | re.MULTILINE)


@pytest.mark.usefixtures("feature_directories")
def test_library_docs__examples_of_the_third_release_run_unchanged(
    released_docs, synthetic_dataset, tmp_path, monkeypatch, capsys
):
    photo_directory = copy_photos(synthetic_dataset, tmp_path / "photos", 80)
    (photo_directory / "damaged.jpg").write_text("<html>")
    header_and_rows = synthetic_dataset.table.read_text("utf-8").splitlines()[:51]
    (tmp_path / "labels.csv").write_text("\n".join(header_and_rows), "utf-8")
    shutil.copytree(STORED_MODELS / "model-3", tmp_path / "results/model")
    monkeypatch.chdir(tmp_path)
    predict, train, assess = list_code_blocks(released_docs["library.md"], "python")

    exec(predict, namespace := {})
    output_by_name = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert output_by_name.keys() == {path.name for path in photo_directory.iterdir()}
    del output_by_name["damaged.jpg"]
    assert {output.split()[0] for output in output_by_name.values()} == {"marked", "unmarked"}
    assert hasattr(namespace["answer"], "grade")

    exec(train, namespace := {})
    assert len(namespace["result"].ranking) == 20
    assert len(load_model(Path("model")).trained_on) == 50

    exec(assess, namespace)
    wrong_rows = namespace["finish"].wrong_rows
    assert wrong_rows.low <= wrong_rows.value <= wrong_rows.high


def test_library_docs__names_of_the_third_release_exist(released_docs, trained_model):
    first_cells = re.findall(r"^\| (`.*?) \|", released_docs["library.md"], flags=re.MULTILINE)
    table_entries = re.findall(r"`([\w.]+)(?:\((.*?)\))?`", "".join(first_cells))
    assert len(table_entries) == 8
    prose_entries = [
        ("wsmial_core.deep.deepen", ""),
        ("wsmial_core.errors.WsmialError", ""),
    ]
    instances = {"Evidence": trained_model.evidence, "model": trained_model.model}
    for name, parameter_list in table_entries + prose_entries:
        root, *attributes = name.split(".")
        if root in instances:
            value = instances[root]
            for attribute in attributes:
                value = getattr(value, attribute)
        else:
            value = pkgutil.resolve_name(name)
        if parameter_list:
            expected_parameters = parameter_list.split(", ")
            inspect.signature(value).bind(*expected_parameters)
            actual_parameters = list(inspect.signature(value).parameters)
            assert actual_parameters[: len(expected_parameters)] == expected_parameters


@pytest.mark.parametrize(
    ("function_name", "keyword"),
    [
        ("wsmial_core.model_files.load_model", "weights"),
        ("wsmial_core.library.predict_photos", "weights"),
        ("wsmial_core.photos.label_table.read_labels", "encoding"),
    ],
)
def test_library_docs__keywords_of_the_third_release_exist(function_name, keyword):
    inspect.signature(pkgutil.resolve_name(function_name)).bind_partial(**{keyword: None})


@pytest.mark.skipif(sys.platform == "win32", reason="the example is a POSIX shell script")
def test_installing_docs__subnet_example_of_the_third_release_runs_unchanged(released_docs):
    blocks = list_code_blocks(released_docs["installing.md"], "sh")
    (example,) = (block for block in blocks if "all_addresses_but" in block)
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    output = subprocess.check_output(
        ["sh", "-c", example + 'echo "$USER_ADDITIONAL_BANNED_SUBNETS"'],
        cwd=REPOSITORY,
        env=build_environment({"PATH": search_path}),
        text=True,
    )
    *ipv4_subnets, ipv6_subnet = map(ipaddress.ip_network, output.strip().split(","))
    assert ipv6_subnet == ipaddress.ip_network("::/0")
    assert not any(ipaddress.ip_address("127.0.0.1") in subnet for subnet in ipv4_subnets)
    collapsed_subnets = ipaddress.collapse_addresses(ipv4_subnets)
    assert sum(subnet.num_addresses for subnet in collapsed_subnets) == 2**32 - 1
