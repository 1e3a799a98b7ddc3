"""A Dockerfile's variables. Those of its image are known only to the node, which expands the rest."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from e2b_dockerfile_utils import ShellLex

from emberbox.errors import EmberboxError
from emberbox_api.steps import PATTERN_EXPANSION


@dataclass(frozen=True)
class Word:
    text: str
    needs: frozenset[str] = frozenset()
    """The variables that only the node knows. With any, the text is as the Dockerfile has it."""

    def for_node(self, expands: bool) -> str:
        return re.sub(r"""[\\$"']""", r"\\\g<0>", self.text) if expands and not self.needs else self.text


@dataclass
class Variables:
    escape: str
    values: dict[str, str | None] = field(default_factory=dict)
    """None for an ARG with no value."""

    def copy(self) -> Self:
        return type(self)(self.escape, dict(self.values))

    def set(self, name: str, word: Word) -> None:
        self.values[name] = word.text
        if word.needs:
            del self.values[name]

    def word(self, raw: str) -> Word:
        """An ARG with no value leaves the image's variable of that name as it is."""
        if not (needs := frozenset(each for each in self.named_in(raw) if self.values.get(each) is None)):
            return Word(self.unset_as_empty(raw))
        if not (
            re.search(PATTERN_EXPANSION, raw) or (self.escape != "\\" and {"\\", self.escape} & set(raw))
        ):
            return Word(raw, needs)
        if unknown := needs - self.values.keys():
            raise EmberboxError(
                f"${min(unknown)} comes from the image, and can be used only as $A, ${{A:-b}} or ${{A:+b}}"
            )
        return Word(self.unset_as_empty(raw))

    def known(self, raw: str) -> str:
        if unknown := self.named_in(raw) - self.values.keys():
            raise EmberboxError(f"${min(unknown)} is needed before the build starts: set it with ARG or ENV")
        return self.unset_as_empty(raw)

    def in_heredoc(self, text: str) -> str:
        if unknown := self.named_in(text, keeps_quotes=True) - self.values.keys():
            raise EmberboxError(
                f"${min(unknown)} is not set by ARG or ENV. To keep it as text, write <<'EOF'"
            )
        return self.unset_as_empty(text, keeps_quotes=True)

    def unset_as_empty(self, raw: str, keeps_quotes: bool = False) -> str:
        values = {name: value for name, value in self.values.items() if value is not None}
        lexer = ShellLex(self.escape, skip_process_quotes=keeps_quotes, env=values, skip_unset_env=False)
        return lexer.process_word(raw)

    def named_in(self, raw: str, keeps_quotes: bool = False) -> frozenset[str]:
        ShellLex(self.escape, skip_process_quotes=keeps_quotes, env=(asked := _Asked())).process_word(raw)
        return frozenset(asked.names)


class _Asked(Mapping[str, str]):
    """It has no variable, and notes which ones it is asked for."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def __getitem__(self, name: str) -> str:
        self.names.append(name)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0
