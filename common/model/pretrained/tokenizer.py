"""A pretrained model's own tokenizer, which a saved model carries inside its file."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from typing_extensions import override

from fedpace.common.errors import InputError
from fedpace.common.model.pretrained.files import CONFIG, TOKENIZER, ModelFiles, check_installed
from fedpace.common.model.text import Tokenizer

SAVED_AS = f"assets/{TOKENIZER}"
# Two tokens mark a text's ends.
FEWEST_TOKENS = 3


class PretrainedTokenizer(Tokenizer):
    """A tokenizer.json, whose truncation gives the length."""

    # Below every id, so that a batch can be trimmed without knowing the model.
    padding = -1

    def __init__(self, definition: str, length: int | None = None) -> None:
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_str(definition)
        self.length = length or tokenizer.truncation.max_length
        tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(self.length)
        self._tokenizer, self._compiled = tokenizer, tokenizer.compile()
        self.size = self._compiled.get_vocab_size()

    @classmethod
    def of(cls, files: ModelFiles, length: int | None) -> Self:
        """Return a model's tokenizer, at that length or at the model's own."""
        if not (path := files.folder / TOKENIZER).is_file():
            raise InputError(
                f"The data is text, and {files.name} has no {TOKENIZER}. Choose a text encoder, "
                "such as hf://sentence-transformers/all-MiniLM-L6-v2."
            )
        config = files.settings(CONFIG)
        # RoBERTa counts its positions from 2.
        limit = config.get("max_position_embeddings", 512) - 2 * (
            "roberta" in config.get("model_type", "")
        )
        if length and not FEWEST_TOKENS <= length <= limit:
            raise InputError(
                f"model.max_tokens must be from {FEWEST_TOKENS} to {limit} for {files.name}."
            )
        own = files.settings("sentence_bert_config.json").get("max_seq_length")
        own = own or files.settings("tokenizer_config.json").get("model_max_length", limit)
        return cls(path.read_text("utf-8"), length or min(int(own), limit))

    @classmethod
    def saved_in(cls, file: Path, length: int | None = None) -> Self | None:
        """Return the tokenizer that `save_into` has put in a model's file, if there is one."""
        if not zipfile.is_zipfile(file):
            return None
        with zipfile.ZipFile(file) as archive:
            if SAVED_AS not in archive.namelist():
                return None
            check_installed(str(file))
            return cls(archive.read(SAVED_AS).decode(), length)

    def save_into(self, file: Path) -> None:
        """Add the tokenizer to a .keras file."""
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(zipfile.ZipInfo(SAVED_AS), self._tokenizer.to_str())

    @override
    def ids(self, texts: Sequence[str], whole: bool = False) -> list[Sequence[int]]:
        # A text that spells out a special token stays text.
        options = {"encode_special_tokens": True} | ({"truncation": None} if whole else {})
        return [self._compiled.encode(text, **options).ids for text in texts]
