"""`setup` with a table of patients, and with invalid stored options."""

import json

from tests.support.cli import read_exported_rows


def store_extra_params(project, **params):
    record = project.get_backend_record()
    body = {"url": record["url"], "project": project.id, "extra_params": json.dumps(params)}
    project.api.patch(f"/api/ml/{record['id']}", body)


def read_extra_params(project):
    return json.loads(project.get_backend_record()["extra_params"])


def test_setup__rejects_nan_and_corrects_invalid_stored_option(backend, project_factory):
    project = project_factory(backend, photo_count=4)
    arguments = "setup", "--project", project.id
    result = backend.run_cli(*arguments, "--max-wrong", "nan", check=False)
    assert (result.exit_code, "nan is not a number" in result.stderr) == (2, True)

    store_extra_params(project, max_wrong=float("nan"), second_reading=True)
    backend.run_cli(*arguments, "--max-wrong", "5")
    assert read_extra_params(project).items() >= {"max_wrong": 5, "second_reading": True}.items()

    store_extra_params(project, max_wrong=float("nan"), second_reading=True)
    assert "NaN of max_wrong is invalid" in backend.run_cli(*arguments).stderr
    params = read_extra_params(project)
    assert ("max_wrong" in params, params["second_reading"]) == (False, True)
    project.wait_until_idle(error=None)


def test_setup__imports_table_of_patients_without_labels(backend, project_factory, tmp_path):
    project = project_factory(backend, photo_count=4)
    names = [task["data"]["file"] for task in project.list_tasks()]
    table = tmp_path / "patients.csv"
    table.write_text("\n".join(["file,patient,age", *(f"{name},P01,54" for name in names)]))
    backend.run_cli("setup", project.photo_directory, "--project", project.id, "--labels", table)
    backend.run_cli("export", "--project", project.id, "--out", tmp_path / "export")
    rows = read_exported_rows(tmp_path / "export").values()
    assert [(row["patient"], row["label"]) for row in rows] == [("P01", "")] * 4
