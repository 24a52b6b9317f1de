"""A backend described by plain values, as flags and YAML give them."""

import inspect
import pkgutil
from dataclasses import dataclass, field, fields
from importlib import import_module
from numbers import Real
from pathlib import Path
from typing import Any, get_args, get_origin

from martingale_trl.backends.backend import Backend
from martingale_trl.errors import MartingaleError


def backend_names() -> list[str]:
    """Each `NAME_backend.py` in this folder is a backend, and names its class as `BACKEND`."""
    modules = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    return [module.removesuffix("_backend") for module in modules if module.endswith("_backend")]


@dataclass(frozen=True, slots=True)
class BackendConfig:
    model: str = field(metadata={"help": "a Hub name, a folder, or a server's name for it"})
    backend: str | None = field(
        default=None,
        metadata={
            "help": "what runs the model (default: openai with a base URL, else transformers)",
            "choices": backend_names(),
        },
    )
    adapter: str | None = field(default=None, metadata={"help": "the folder of a LoRA adapter"})
    base_url: str | None = field(
        default=None, metadata={"help": "an OpenAI-compatible server, such as http://localhost:8000/v1"}
    )
    api_key_env: str | None = field(
        default=None, metadata={"help": "the environment variable that holds the server's key"}
    )
    batch_size: int | None = field(default=None, metadata={"help": "rows or requests under way at once"})
    load_in_4bit: bool | None = field(default=None, metadata={"help": "quantise with bitsandbytes"})
    chat_template_kwargs: dict[str, Any] | None = field(
        default=None, metadata={"help": 'arguments of the chat template, such as {"enable_thinking": false}'}
    )
    backend_options: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "further arguments of the backend's class"}
    )

    @property
    def name(self) -> str:
        return self.backend or ("openai" if self.base_url else "transformers")

    def build(self) -> Backend:
        """Checks the settings, but loads no weights and sends no request."""
        if (name := self.name) not in backend_names():
            raise MartingaleError(f"backend is {name!r}: choose from {', '.join(backend_names())}")
        backend_class = import_module(f"{__package__}.{name}_backend").BACKEND
        named = [f.name for f in fields(self) if f.name not in ("backend", "backend_options")]
        arguments = {key: getattr(self, key) for key in named if getattr(self, key) is not None}
        arguments |= self.backend_options
        signature = inspect.signature(backend_class)
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise MartingaleError(
                f"the {name} backend: {error}. Its settings are {', '.join(signature.parameters)}."
            ) from None
        for key, value in self.backend_options.items():
            kinds = get_args(wanted := signature.parameters[key].annotation) or (wanted,)
            classes = tuple(Real if kind is float else get_origin(kind) or kind for kind in kinds)
            if wanted is not Any and not isinstance(value, classes):
                raise MartingaleError(
                    f"the {name} backend: {key} must be {inspect.formatannotation(wanted)}."
                )
        return backend_class(**arguments)
