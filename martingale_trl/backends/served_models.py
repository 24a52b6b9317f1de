"""What a server calls our model, which adapters it holds for us, and what its chat template writes."""

import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

from martingale_trl.backends.adapters import adapter_version, refuse_what_vllm_ignores
from martingale_trl.backends.chat_template import TemplateFacts
from martingale_trl.backends.http_client import HttpClient, Rejected, RowFailure
from martingale_trl.data.records import Message
from martingale_trl.errors import MartingaleError

# By `owned_by`. These servers default to a top-k, a min-p or a penalty of their own or of the model's.
# Hosted services reject the fields.
_NO_CUTS_OR_PENALTIES = {
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
_NEUTRAL_SAMPLING: dict[str, dict[str, Any]] = {
    "vllm": _NO_CUTS_OR_PENALTIES,
    "sglang": _NO_CUTS_OR_PENALTIES,
    "llamacpp": {"samplers": ["temperature", "top_p"]},
}
# A trainer that samples ahead uses two, and an evaluation beside it a third.
_ADAPTERS_KEPT = 3
_BLAMES_THE_SETUP = re.compile(
    r"lora.rank|not enabled|lora_manager|not.?found|no such|permission", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    engine: str | None = None
    """`vllm`, `sglang` or `llamacpp`, or None for any other service."""
    context: int | None = None
    """The most tokens of a prompt and its reply, if the server says."""

    @property
    def is_self_hosted(self) -> bool:
        return self.engine is not None

    @property
    def neutral_sampling(self) -> dict[str, Any]:
        return _NEUTRAL_SAMPLING.get(self.engine or "", {})


class Server:
    """Backends that differ only in their adapter share it, from any thread."""

    def __init__(self, client: HttpClient, model: str, template_fields: dict[str, Any]) -> None:
        self._client, self._model, self._template_fields = client, model, template_fields
        self._lock = threading.RLock()
        self._base: ServedModel | None = None
        self._listed: dict[str, Any] = {}
        self._adapters: dict[str, ServedModel] = {}  # The one used longest ago comes first.
        self._rendered = lru_cache(maxsize=4096)(self._render)
        self.template = cache(self._template)

    def forget(self) -> None:
        """Ask anew what it serves. A server that was restarted has lost our adapters."""
        with self._lock:
            self._base = None

    def base(self) -> ServedModel:
        with self._lock:
            self._base = self._base or self._find_base()
            return self._base

    def adapted(self, adapter: str, check: Callable[[ServedModel], None]) -> ServedModel:
        """Loads the adapter if need be. `check` is called before its first use."""
        name = f"martingale-{adapter_version(adapter)}"
        with self._lock:
            base = self.base()
            if name not in self._listed:
                self.load_adapter(name, adapter)
            if (served := self._adapters.pop(name, None)) is None:
                served = replace(base, name=f"{self._model}:{name}" if base.engine == "sglang" else name)
                check(served)
            self._adapters[name] = served
            for old in list(self._adapters)[:-_ADAPTERS_KEPT]:
                self.unload_adapter(old)
            return served

    def load_adapter(self, name: str, adapter: str) -> None:
        if self.base().engine not in ("vllm", "sglang"):
            raise MartingaleError(
                f"{self._client.base_url} shows no vLLM or SGLang server, so it cannot load {adapter}. Check "
                "the key, or serve the adapter yourself and give its name there as the model."
            )
        if self.base().engine == "vllm":
            refuse_what_vllm_ignores(adapter)
        if (refusal := self._refusal_to_load(name, adapter)) and "already" not in refusal:
            raise self._not_loaded(adapter, refusal)
        self._listed[name] = {}

    def try_loading(self, adapter: str) -> None:
        """Tests the server's flags and its view of the path. It need not make sense of the weights."""
        name = f"martingale-check-{adapter_version(adapter)}"
        if (refusal := self._refusal_to_load(name, adapter)) is None:
            self.unload_adapter(name)
        elif _BLAMES_THE_SETUP.search(refusal):
            raise self._not_loaded(adapter, refusal)

    def reload_adapter(self, served: ServedModel, adapter: str) -> None:
        """For a server that was restarted during the job."""
        name = served.name.rpartition(":")[2]
        if name == f"martingale-{adapter_version(adapter)}":  # Or other weights would get the old name.
            self.load_adapter(name, adapter)

    def unload_adapter(self, name: str) -> None:
        self._adapters.pop(name, None)
        self._listed.pop(name, None)
        with suppress(Rejected, RowFailure):  # A restart has unloaded it already.
            self._ask_about_adapter("unload_lora_adapter", {"lora_name": name})

    def prompt(self, messages: list[Message]) -> str:
        """What the server's own chat template makes of these messages. For vLLM and llama.cpp."""
        return self._rendered(json.dumps(messages))

    def count_tokens(self, text: str) -> int:
        """For vLLM and llama.cpp."""
        if self.base().engine == "llamacpp":
            return len(self._ask("tokenize", {"content": text, "add_special": True})["tokens"])
        return len(self._ask("tokenize", {"prompt": text, "add_special_tokens": False})["tokens"])

    def _refusal_to_load(self, name: str, adapter: str) -> str | None:
        try:
            self._ask_about_adapter("load_lora_adapter", {"lora_name": name, "lora_path": adapter})
        except (Rejected, RowFailure) as failure:
            return failure.detail if isinstance(failure, Rejected) else str(failure)
        return None

    def _not_loaded(self, adapter: str, refusal: str) -> MartingaleError:
        return MartingaleError(
            f"{self._client.base_url} did not load the adapter {adapter}: {refusal}. The server must be able "
            "to read that path, and run with --enable-lora and a --max-lora-rank as high as the adapter's; "
            "vLLM also needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
        )

    def _find_base(self) -> ServedModel:
        try:
            entries = self._client.request("/models", None, threading.Event()).get("data") or []
        except RowFailure as failure:
            raise MartingaleError(
                f"{self._client.base_url}: {failure}. Check that the server runs there."
            ) from None
        except Rejected as rejection:
            # A service may keep no list, or want another kind of key for it. A real request then decides.
            if rejection.status < 400:
                raise
            entries = []
        self._listed = {str(entry.get("id")): entry for entry in entries if isinstance(entry, dict)}
        first: dict[str, Any] = next(iter(self._listed.values()), {})
        if (engine := first.get("owned_by")) not in _NEUTRAL_SAMPLING:
            return ServedModel(self._model)
        # A self-hosted server may answer to any name with the one model that it has.
        if not self._listed.keys() & {self._model, self._model.rpartition(":")[0]}:
            raise MartingaleError(
                f"{self._client.base_url} does not serve {self._model!r}: "
                f"choose from {', '.join(self._listed)}"
            )
        context = first.get("max_model_len") or (first.get("meta") or {}).get("n_ctx")
        return ServedModel(self._model, engine, context)

    def _template(self) -> TemplateFacts:
        def prompt_if_taken(messages: list[Message]) -> str:
            try:
                return self.prompt(messages)
            except Rejected:
                return ""
            except RowFailure as failure:
                if failure.status is None or failure.status > 500:  # llama.cpp refuses messages with a 500.
                    raise
                return ""

        shows_prompts = self.base().engine in ("vllm", "llamacpp")
        return TemplateFacts.of(prompt_if_taken) if shows_prompts else TemplateFacts()

    def _render(self, messages: str) -> str:
        body = {"messages": json.loads(messages), "add_generation_prompt": True} | self._template_fields
        if self.base().engine == "llamacpp":
            return self._ask("apply-template", body)["prompt"]
        return self._ask("detokenize", {"tokens": self._ask("tokenize", body)["tokens"]})["prompt"]

    def _ask(self, route: str, body: dict[str, Any]) -> Any:
        url = f"{self._client.root_url}/{route}"
        return self._client.request(url, {"model": self._model} | body, threading.Event())

    def _ask_about_adapter(self, route: str, body: dict[str, Any]) -> None:
        root = self._client.root_url if self.base().engine == "sglang" else self._client.base_url
        self._client.request(f"{root}/{route}", body, threading.Event(), plain=True)
