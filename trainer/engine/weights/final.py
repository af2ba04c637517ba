"""Writing the trained model in the form of the checkpoint that it started from, with all that the checkpoint had."""

import shutil
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from infra.models.parts import text_parameters
from infra.models.pretrained import Pretrained, find_model_file
from infra.models.stored import stored_tensors

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def save_model(model: Any, tensors: dict[str, Tensor], original: Pretrained, folder: Path) -> None:
    """Save `tensors`, which are the model's whole state on the CPU, under the original's names.

    What was not trained is copied from the original: its towers, the layers that transformers does not load (those for
    multi-token prediction), and the files of its processor.
    """
    tied = model.all_tied_weights_keys or {}
    towers = dict(model.named_parameters()).keys() - text_parameters(model).keys()
    saved = revert_weight_conversion(model, {name: tensor for name, tensor in tensors.items() if name not in tied})
    stored = {} if original.quantization else stored_tensors(original.base)
    # If the original names its tensors in another way, there is no telling which of them have been trained.
    if saved.keys() <= stored.keys():
        copies = revert_weight_conversion(model, {name: tensors[name].clone() for name in tied})
        untrained = revert_weight_conversion(model, {name: tensors[name] for name in towers})
        for name in (stored.keys() - saved.keys()) | untrained.keys():
            saved[name] = copies[name] if name in copies else stored[name][...]
    model.save_pretrained(folder, state_dict=saved, save_original_format=False)
    for name in _PROCESSOR_FILES:
        if path := find_model_file(original.base, name):
            shutil.copyfile(path, folder / name)
