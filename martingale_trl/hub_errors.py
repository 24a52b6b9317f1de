"""One clear error for a model or a data set that cannot be loaded from a folder or the Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from martingale_trl.errors import MartingaleError, is_out_of_memory

_ADAPTER_CONFIG = "adapter_config.json"
_CLIENT_LOG = logging.getLogger("huggingface_hub.utils._http")


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    """`what` is for the message, such as "the model" or "the data set"."""
    if not Path(name).is_dir() and is_meant_as_folder(name):
        raise MartingaleError(
            f"cannot load {what}: there is no folder {name}. Check the path, which starts from the working "
            "directory, or the adapter's base_model_name_or_path."
        )
    try:
        with _one_notice_of_retries():
            yield
    except Exception as error:
        if (advice := _advice(name, error)) is None:
            raise
        raise MartingaleError(f"cannot load {what} {name!r}. {advice}") from None


def is_adapter(name: str, revision: str | None = None) -> bool:
    """Whether this folder or repository holds an adapter. Call it within `loading`."""
    folder = Path(name)
    return (folder / _ADAPTER_CONFIG).is_file() if folder.is_dir() else _hub_has_adapter(name, revision)


@cache
def _hub_has_adapter(name: str, revision: str | None) -> bool:
    """Transformers' own look-up says no when the Hub is down, and so each next one waits out its retries."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return bool(hf_hub_download(name, _ADAPTER_CONFIG, revision=revision))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        codes = {c.response.status_code for c in _causes(error) if isinstance(c, errors.HfHubHTTPError)}
        is_cached_model = isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str)
        # A refusal may be of this file alone. If it is not, loading the model meets it again at once.
        if codes & {401, 403, 404} or is_cached_model:
            return False
        raise


def is_meant_as_folder(name: str) -> bool:
    """Whether no repository on the Hub could have this name."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


@contextmanager
def _one_notice_of_retries() -> Iterator[None]:
    """The Hub's client logs two lines for each of its tries, which would bury our message."""
    has_told = False

    def is_news(record: logging.LogRecord) -> bool:
        nonlocal has_told
        if not any(words in record.getMessage() for words in ("thrown while requesting", "Retrying in")):
            return True
        if has_told:
            return False
        has_told = True
        advice = "Trying again for a while. With HF_HUB_OFFLINE=1, the cache is used at once."
        record.msg, record.args = f"{record.getMessage()}. {advice}", None
        return True

    _CLIENT_LOG.addFilter(is_news)
    try:
        yield
    finally:
        _CLIENT_LOG.removeFilter(is_news)


def _advice(name: str, error: Exception) -> str | None:
    """None for a bug, and for an error that has a message of its own."""
    from safetensors import SafetensorError

    if isinstance(error, MartingaleError) or is_out_of_memory(error):
        return None
    if isinstance(error, RuntimeError) and "mismatch" in str(error):
        return (
            "Its weights have other shapes than its model's config gives. Check that an adapter is for this "
            "base. If it added tokens, resize the base's embeddings and merge the adapter into it, or pass "
            "the loaded model."
        )
    if isinstance(error, SafetensorError):
        return f"Its weights are damaged ({error}). Fetch them again."
    if not Path(name).is_dir() and (advice := _hub_advice(error)):
        return advice
    if isinstance(error, OSError | ValueError | ImportError):
        return f"Check its name and settings. ({' '.join(str(error).split())})"
    return None


def _hub_advice(error: BaseException) -> str | None:
    """Each library wraps the Hub client's error in words of its own, so look at the causes."""
    from huggingface_hub import constants, errors

    causes = list(_causes(error))

    def has(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if has(errors.GatedRepoError):
        return "It is gated: ask for access on its Hub page, then set HF_TOKEN or run `hf auth login`."
    if has(errors.RepositoryNotFoundError):
        return (
            "There is no such folder, and the Hub has no such repository. Check the name. If it is private, "
            "set HF_TOKEN or run `hf auth login`."
        )
    if has(errors.RevisionNotFoundError):
        return "The Hub has no such revision of it. Check the branch, tag or commit."
    replies = [cause.response for cause in causes if isinstance(cause, errors.HfHubHTTPError)]
    if has(errors.RemoteEntryNotFoundError):
        return None
    if replies:
        return (
            f"The Hub answered with HTTP {replies[0].status_code}. Check HF_TOKEN, try again later, or give "
            "a folder that holds it."
        )
    if has(errors.LocalEntryNotFoundError, ConnectionError, errors.HTTPError):
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
        return f"It is not in the cache, and {cause}. Go online, or give a folder that holds it."
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
