"""The samples for one model: the user's, read one at a time, or else one that is made up."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ..base.errors import LnfuseError
from ..graph.model import Model
from ..graph.site import Site
from ..options import Options
from .files import find_samples
from .made_up import InputMaker

Progress = Callable[[str], None]

_BAR = 20


class DataLoader:
    """With `one_of_many`, the samples serve several models, and a name may be another model's."""

    def __init__(
        self,
        model: Model,
        sites: Sequence[Site],
        options: Options,
        progress: Progress,
        one_of_many: bool,
    ) -> None:
        self._model, self._options = model, options
        self._progress, self._one_of_many = progress, one_of_many
        self._boundaries = [site.boundary for site in sites if site.boundary]
        self._stored = find_samples(options.inputs)
        defaults = {tensor.name for tensor in model.proto.graph.initializer}
        self._names = [name for name in model.main.inputs if name not in defaults]
        self.warnings: dict[str, None] = {}

    def __len__(self) -> int:
        """The number of samples that the user gave."""
        return len(self._stored)

    def makers(self, doing: str) -> Iterator[InputMaker]:
        """One for each sample, which makes up what that lacks."""
        if not self._stored:
            self._progress(doing)
            yield self._checked(InputMaker(self._model, {}, self._options.shape, self._boundaries))
        for done, sample in enumerate(self._stored):
            bar = ("#" * (_BAR * done // len(self))).ljust(_BAR, "-")
            self._progress(f"{doing} [{bar}] sample {done + 1} of {len(self)}")
            given, shapes = sample.read(self._names), self._options.shape
            maker = InputMaker(self._model, given, shapes, self._boundaries, sample.name)
            yield self._checked(maker)

    def _checked(self, maker: InputMaker) -> InputMaker:
        where = f"{maker.origin}: " if maker.origin else ""
        for name in maker.unused:
            if not self._one_of_many:
                raise LnfuseError(
                    f"{where}the model has no input '{name}'; it has {', '.join(self._names[:8])}. "
                    "Mend --inputs or --shape"
                )
            self.warnings[f"it has no input '{name}' for --inputs or --shape"] = None
        for name in maker.missing:
            lack = f"{where}it has no value for the input '{name}'"
            if self._options.float16:
                raise LnfuseError(f"{lack}, and --float16 makes up no part of a sample. Add it")
            if not any(f"'{name}', which" in warning for warning in self.warnings):
                self.warnings[f"{lack}, which is made up"] = None
        return maker
