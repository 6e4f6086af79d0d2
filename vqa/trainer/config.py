"""Every setting of an experiment, the presets, and how files and `--set` change them."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from vqa.data.files import AnyPath, read_text
from vqa.errors import VqaError, listed, suggest

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Width = Annotated[int, Meta(ge=1, le=16_384)]
Few = Annotated[int, Meta(ge=1, le=64)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Split = Literal["train", "val"]


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The values here are the `default` preset. docs/training.md explains each one."""

    # Data
    train_splits: Annotated[tuple[Split, ...], Meta(min_length=1)] = ("train",)
    extra_datasets: tuple[str, ...] = ()
    holdout: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    skip_missing: bool = False
    answers: Count = 3000
    min_word_count: Count = 2

    # Question
    embedding_width: Width = 300
    gru_width: Width = 1024
    question_pooling: Literal["last", "max"] = "max"
    self_attention: bool = False
    word_vectors: str | None = None
    skip_thoughts: str | None = None
    sentence_encoder: str | None = None

    # Attention
    attention: Literal["none", "spatial", "channel", "mixed", "hybrid"] = "hybrid"
    question_only: bool = False
    glimpses: Few = 1
    attention_width: Width = 256
    attention_gain: Amount = 4.0
    reduction: Width = 16
    compensation: Amount = 0.1

    # Fusion and answer
    fusion: Literal["mlb", "mutan"] = "mlb"
    fusion_width: Width = 1024
    mutan_width: Width = 320
    mutan_rank: Few = 5
    answer: Literal["classifier", "decoder"] = "classifier"
    decoder_width: Width = 512
    init: Literal["pytorch", "he"] = "pytorch"
    layer_norm: bool = True
    residual: bool = True
    dropout: Share = 0.3
    image_dropout: Share | None = None
    question_dropout: Share = 0.15
    word_dropout: Share = 0.03

    # Optimisation
    epochs: Count | None = None
    batch_size: Count | None = None
    learning_rate: Annotated[float, Meta(gt=0)] = 2.5e-3
    schedule: Literal["one-cycle", "constant"] = "one-cycle"
    weight_decay: Amount | None = None
    average_weights: Share = 0.2
    precision: Literal["auto", "fp32"] = "auto"
    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0
    checkpoint_seconds: Amount = 300

    def scaled_to(self, questions: int) -> Config:
        """Fill in what was left to depend on the amount of training data."""
        batch_size = self.batch_size or min(512, max(32, 2 ** round(math.log2(2 * math.sqrt(questions)))))
        steps = math.ceil(questions / batch_size)
        scaled = {
            "batch_size": batch_size,
            "epochs": max(12, min(100, round(400 / steps))),
            "weight_decay": round(min(3.0, 100 / steps), 4),  # so that weights fade over a few epochs
            "image_dropout": 0.7 if questions < 50_000 else 0.5,  # 0.5 is MLB's, on full VQA
        }
        return msgspec.structs.replace(self, **{k: v for k, v in scaled.items() if getattr(self, k) is None})


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "min_word_count": 1,
        "embedding_width": 620,
        "gru_width": 2400,
        "question_pooling": "last",
        "attention_gain": 1.0,
        "attention_width": 1200,
        "fusion_width": 1200,
        "init": "he",
        "layer_norm": False,
        "residual": False,
        "dropout": 0.0,
        "image_dropout": 0.0,
        "question_dropout": 0.0,
        "word_dropout": 0.0,
        "learning_rate": 1e-3,
        "schedule": "constant",
        "weight_decay": 0.0,
        "average_weights": 0.0,
    },
}
Settings = Mapping[str, Any] | Sequence[str]
_TYPES = get_type_hints(Config, include_extras=True)
_FILES = ("word_vectors", "skip_thoughts", "sentence_encoder")


def _interpret(kind: Any, text: str) -> Any:
    """A value typed as text, in the form that its setting takes."""
    text = text.strip().strip("\"'")
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    if get_origin(kind) is tuple:
        return [item for part in text.strip("[]").split(",") if (item := _interpret(get_args(kind)[0], part))]
    if type(None) in get_args(kind) and text.lower() in ("", "auto", "none"):
        return None
    return text if kind in (str, str | None) else text.lower()


def _checked(settings: Mapping[str, Any], where: str, folder: Path) -> dict[str, Any]:
    checked = {}
    for typed, value in settings.items():
        key = typed.strip().lower().replace("-", "_")
        if key not in _TYPES:
            raise VqaError(f"{where}: there is no setting {typed!r}.{suggest(key, _TYPES)} See: vqa config")
        value = value.item() if hasattr(value, "item") else value  # a NumPy number
        given = _interpret(_TYPES[key], str(value)) if isinstance(value, str | Path) else value
        if isinstance(given, str) and given.startswith("."):
            given = given if key in _FILES else f"0{given}"
        try:
            checked[key] = msgspec.convert(given, _TYPES[key], strict=False)
        except msgspec.ValidationError as error:
            hint = (
                f"Choose from: {', '.join(get_args(_TYPES[key]))}"
                if get_origin(_TYPES[key]) is Literal
                else error
            )
            raise VqaError(f"{where}: {key} cannot be {value!r}. {hint}.") from error
        if key in _FILES and given and (path := folder / Path(given).expanduser()).exists():
            checked[key] = str(path.resolve())
    return checked


def _from_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise VqaError(
            f"--config {path} is neither a file nor a preset. The presets are: {', '.join(PRESETS)}."
        )
    try:
        settings = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise VqaError(f'{path} is not valid TOML: {error}. Write lines such as: fusion = "mutan"') from error
    for key in [key for key, value in settings.items() if isinstance(value, dict)]:
        raise VqaError(f"{path}: settings take no [{key}] heading. Remove that line.")
    preset = str(settings.pop("preset", "default")).lower()
    if preset not in PRESETS:
        raise VqaError(f"{path}: preset cannot be {preset!r}. Choose from: {', '.join(PRESETS)}.")
    return PRESETS[preset] | _checked(settings, str(path), path.parent)


def load_config(source: Config | AnyPath | None = None, settings: Settings = (), **flags: Any) -> Config:
    """A preset, file or Config; then `settings` (a mapping, or `key=value` strings); then `flags` that are set."""
    if isinstance(source, Config):
        values = msgspec.structs.asdict(source)
    else:
        source = str(source or "default")
        values = PRESETS[source] if source in PRESETS else _from_file(Path(source))
    if not isinstance(settings, Mapping):
        settings = listed(settings)
        for setting in [setting for setting in settings if "=" not in setting]:
            raise VqaError(f"--set {setting}: write key=value, such as --set fusion=mutan")
        settings = dict(setting.split("=", 1) for setting in settings)
    given = {flag: value for flag, value in flags.items() if value is not None}
    config = msgspec.convert(
        values | _checked(settings, "--set", Path()) | _checked(given, "The flags", Path()), Config
    )
    if len(sources := [key for key in _FILES if getattr(config, key)]) > 1:
        raise VqaError(f"{' and '.join(sources)} each supply the question encoder. Set only one.")
    if config.sentence_encoder and config.self_attention:
        raise VqaError("self_attention works on the GRU, which sentence_encoder replaces. Set only one.")
    return config
