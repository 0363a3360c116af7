"""A project in a real Label Studio, as its annotators and a manager's scripts see it."""

import io
import json

from ls_backend.studio.records import MODEL_VERSION
from tests.support.payloads import make_choice_result
from wsmial_core.photos.synthetic import generate_tongue


class LiveProject:
    def __init__(self, backend, project_id):
        self.backend, self.id, self.api = backend, project_id, backend.studio.api
        self.api_path = f"/api/projects/{project_id}"

    @property
    def directory(self):
        return next(self.backend.home.glob(f"projects/{self.id}-*"))

    def list_tasks(self):
        options = {"project": self.id, "page_size": 20_000, "resolve_uri": "false"}
        tasks = self.api.get("/api/tasks/", include="id,data,is_labeled", **options)["tasks"]
        return sorted(tasks, key=lambda task: task["id"])

    def get_backend_record(self):
        return self.api.get("/api/ml/", project=self.id)[0]

    def get_webhook(self):
        return self.api.get("/api/webhooks/", project=self.id)[0]

    def start_training(self):
        self.api.post(f"/api/ml/{self.get_backend_record()['id']}/train", {})

    def list_predictions(self):
        return self.api.get("/api/predictions/", project=self.id)

    def get_ranking(self):
        """Return the backend's predictions in the order in which their tasks are served."""
        predictions = [
            prediction
            for prediction in self.list_predictions()
            if prediction["model_version"] == MODEL_VERSION
        ]
        return sorted(predictions, key=lambda prediction: prediction["score"])

    def get_queue_head(self):
        return [prediction for prediction in self.get_ranking() if prediction["score"] < 0.5]

    def read_state(self):
        return json.loads((self.directory / "state.json").read_text())

    def assert_one_prediction_per_task(self):
        task_ids = sorted(prediction["task"] for prediction in self.get_ranking())
        assert task_ids == [task["id"] for task in self.list_tasks()]

    def get_status(self):
        statuses = self.backend.http.get("/status").json()["projects"]
        return next((status for status in statuses if status["project"] == self.id), None)

    def wait_until_idle(self, label_count=None, **expected_fields):
        """Let the backend finish its work, and return a status with these values.

        An in-process backend runs its cycles here. A subprocess is polled.
        """

        def is_idle(status):
            assert "Unexpected" not in str(status and status["error"])
            return (
                status
                and status["activity"] == "Waiting for answers"
                and status["last_round"]
                and label_count in (None, status["last_round"]["labels"])
                and all(status[name] == value for name, value in expected_fields.items())
            )

        return self.backend.wait_for_status(self, is_idle)

    def wait_until_ranked(self, label_count):
        """Wait for a round with this many labels. A subprocess may still update other tasks."""
        self.backend.wait_for_status(
            self, lambda status: status["last_round"]["labels"] == label_count
        )

    def get_next_task(self, user=None):
        return (user or self.api).post(f"/api/dm/actions?id=next_task&project={self.id}", {})

    def submit(self, task, result, user=None, **fields):
        """Submit as the editor does, naming the prediction that filled it."""
        if task.get("predictions"):
            fields["parent_prediction"] = task["predictions"][0]["id"]
        path = f"/api/tasks/{task['id']}/annotations/"
        return (user or self.api).post(path, {"result": result, **fields})

    def upload_tongues(self, seeds):
        """Upload synthetic tongues as the Import page does, and return their labels by name."""
        tongues, files = {f"{seed}.jpg": generate_tongue(seed) for seed in seeds}, {}
        for name, tongue in tongues.items():
            tongue.image.save(buffer := io.BytesIO(), "JPEG")
            files[name] = name, buffer.getvalue()
        self.api.post(f"{self.api_path}/import", files=files)
        return {name: bool(tongue.marks) for name, tongue in tongues.items()}

    def annotate_next_task(self, labels_by_name, user=None):
        """Submit the true label of the next task, and return the task as it was served."""
        task = self.get_next_task(user)
        self.submit(task, make_choice_result(labels_by_name[task["data"]["file"]]), user)
        return task

    def update_label(self, task, marked):
        annotation = self.api.get(f"/api/tasks/{task['id']}/annotations/")[0]
        body = {"result": make_choice_result(marked)}
        return self.api.patch(f"/api/annotations/{annotation['id']}/", body)

    def remove_prefills(self, annotated_tasks):
        """Change all labels to unmarked, since there is no model with only one class."""
        for task in annotated_tasks:
            self.update_label(task, marked=False)
        self.wait_until_idle(len(annotated_tasks), prefilling=False)

    def request_predictions(self, *task_ids):
        body = {"project": f"{self.id}.1", "tasks": [{"id": task_id} for task_id in task_ids]}
        return self.backend.http.post("/predict", json=body).raise_for_status().json()["results"]
