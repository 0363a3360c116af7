"""Copying and uploading the synthetic dataset's photos, whose features are already cached."""

import shutil


def copy_photos(dataset, directory, stop, *, start=0):
    """Copy the photos with the indices from `start` to `stop`, and return `directory`."""
    directory.mkdir(exist_ok=True)
    for path in list(dataset.files.values())[start:stop]:
        shutil.copy(path, directory)
    return directory


def upload_photos(project, paths):
    """Upload files as the Import page does."""
    files = {path.name: (path.name, path.read_bytes()) for path in paths}
    project.api.post(f"{project.api_path}/import", files=files)
