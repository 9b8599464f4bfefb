"""This module reads a measured pass: what each layer kept, and what was where at each device's highest moment.

The pass is cut into stretches wherever a layer is called or returns, and wherever backward comes back to such a point.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tuiwatch.hook.allocator.peaks import PeakSpan
from tuiwatch.hook.models.counting import CountedBytes
from tuiwatch.model.layers import MeasuredHigh

LayerKey = tuple[int, str]
"""A key is the id of a model and the name of one of its layers."""


@dataclass(slots=True)
class Stretch:
    stage: str
    layer: LayerKey | None = None
    """This layer is charged. It is running, or was the last to run."""
    is_running: bool = False
    in_model: bool = True
    is_loss: bool = False
    spans: Sequence[PeakSpan] = ()
    reached: int | None = None
    """Backward has come through every stretch of the forward pass from this one on."""


class Timeline(NamedTuple):
    step: int
    start: Mapping[int, int]
    """Each device held this much as the pass began."""
    counted: Mapping[int, CountedBytes]
    freed_gradients: dict[int, int]
    """Each device lost these gradients between the forward pass and backward, as to `zero_grad`."""
    stretches: list[Stretch]

    def kept(self) -> "Counter[LayerKey]":
        """Return what each layer added in the model's own calls."""
        kept: Counter[LayerKey] = Counter()
        before = sum(self.start.values())
        for stretch in self.stretches:
            now = sum(span.allocated_bytes for span in stretch.spans)
            if stretch.layer and stretch.in_model:
                kept[stretch.layer] += now - before
            before = now
        return kept

    def highs(self, layers: Mapping[int, Sequence[str]]) -> Iterator[tuple[int, MeasuredHigh]]:
        """Yield each model's part in each device's highest moment. `layers` names each model's layers."""
        for device in {span.device for stretch in self.stretches for span in stretch.spans}:
            own = [(stretch, span) for stretch in self.stretches for span in stretch.spans if span.device == device]
            place = max(range(len(own)), key=lambda each: own[each][1].least_peak_bytes)
            top, size_bytes = own[place][0], own[place][1].least_peak_bytes
            # A passive hook knows only bounds, and so may not know which stretch was the highest.
            is_sure = all(span.most_peak_bytes <= size_bytes for stretch, span in own if stretch is not top)
            added: Counter[LayerKey | str | None] = Counter()
            before = self.start.get(device, 0)
            for stretch, span in own[: place + 1]:
                now = size_bytes if stretch is top else span.allocated_bytes
                added["loss" if stretch.is_loss else stretch.layer or stretch.stage] += now - before
                before = now
            freed_bytes = 0 if top.reached is None else self.freed_gradients.get(device, 0)
            counted = self.counted.get(device, CountedBytes(0, 0, 0, 0))
            high = MeasuredHigh(
                f"cuda:{device}",
                top.stage,
                size_bytes,
                self.step,
                in_loss=is_sure and top.is_loss,
                loss_bytes=max(0, added["loss"] + freed_bytes),
                step_bytes=max(0, added["optimizer"]),
                had_gradients=counted.gradient_bytes > freed_bytes,
                had_state=counted.optimizer_bytes > 0,
            )
            undone = {each.layer for each in self.stretches} - {each.layer for each in self.stretches[: top.reached]}
            for model, names in layers.items():
                layer = top.layer[1] or "(root)" if is_sure and top.layer and top.layer[0] == model else None
                passed = [name for name in names if top.reached == 0 or (model, name) in undone]
                part = replace(
                    high,
                    layer=layer,
                    is_after_layer=layer is not None and not top.is_running,
                    added_bytes={name or "(root)": held for name in names if (held := added[model, name]) > 0},
                    new_gradients=tuple(name or "(root)" for name in passed if not high.had_gradients),
                )
                yield model, part
