"""A tokenizer's files, as of the last save. Writing them is slow, so that waits for a change."""

import io
import pickle
from typing import Any

from orchestrator.libraries.scratch import files_written_by
from orchestrator.libraries.wrappers import is_a


class TokenizerFiles:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._signature: bytes | None = None
        self.files: dict[str, bytes] = {}
        self.refresh()

    def refresh(self) -> None:
        if (tokenizer := self._tokenizer) is None:
            return
        if not self._signature or self._signature != _sign(tokenizer):
            self.files = files_written_by(tokenizer.save_pretrained)
            self._signature = _sign(tokenizer)  # afterwards, since writing may change it


class _Signer(pickle.Pickler):
    """Its output is only compared, and never loaded."""

    def persistent_id(self, value: Any) -> Any:
        if not is_a(value, "tokenizers", "Tokenizer"):
            return None
        # All but the vocabulary, which is large, and which only grows by added tokens.
        steps = (value.normalizer, value.pre_tokenizer, value.post_processor, value.decoder)
        added = sorted(value.get_added_tokens_decoder().items())
        return [
            id(value),
            value.get_vocab_size(False),
            value.padding,
            value.truncation,
            steps,
            added,
        ]


def _sign(tokenizer: Any) -> bytes | None:
    try:
        _Signer(signature := io.BytesIO()).dump(tokenizer)
    except Exception:  # it is then written each time
        return None
    return signature.getvalue()
