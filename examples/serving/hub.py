"""Where a model's files come from."""

from pathlib import Path

from huggingface_hub import hf_hub_download


def model_files(model, *names):
    """The paths of these files, in a folder or else by name from the Hugging Face Hub."""
    if not Path(model).is_dir():
        return [hf_hub_download(model, name) for name in names]
    for name in names:
        if not Path(model, name).is_file():
            raise FileNotFoundError(f"The folder {model!r} has no {name}.")
    return [str(Path(model, name)) for name in names]
