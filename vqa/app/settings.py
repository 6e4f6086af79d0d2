"""`vqa config`: the settings that a run would start from."""

from collections.abc import Mapping

import msgspec

from vqa.data.files import AnyPath
from vqa.runtime.errors import explained
from vqa.trainer.settings import ModelSettings, Settings, heeded, load_config, model_of
lazy from vqa.trainer.runs.models import AnyModel, ModelSource


@explained
def config(
    preset: AnyPath = "default", set: Settings = (), *, model: AnyModel | None = None
) -> Mapping[str, object]:
    """Every setting of a preset or file, in the form that `train(set=...)` takes. None leaves one to the data."""
    model = model or ("clip" if model_of(preset) == "clip" else None)
    own = ModelSource(model).settings if model else ModelSettings()
    return msgspec.json.decode(msgspec.json.encode(heeded(load_config(preset, set, own), own.takes_config)))
