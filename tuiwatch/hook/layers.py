"""Builds a model's layer map."""

from dataclasses import replace
from typing import Any

from tuiwatch.hook import internals
from tuiwatch.hook.outline import Node, joined, layers_of
from tuiwatch.hook.tally import Tally
from tuiwatch.hook.tensors import dtype_name, logical_count, pieces
from tuiwatch.model.layers import Layer, Model


def map_model(torch: Any, tree: Node, tally: Tally) -> Model:
    """Whatever is mapped is also added to `tally`."""
    mapper = _Mapper(torch, tally)
    layers = [layer for node, whole in layers_of(tree) if (layer := mapper.layer(node, whole))]
    if any(device.startswith("cuda") for layer in layers for device in layer.devices):
        layers = [replace(layer, offloaded=True) if "cpu" in layer.devices else layer for layer in layers]
    return Model(tree.kind, tuple(layers))


class _Mapper:
    def __init__(self, torch: Any, tally: Tally) -> None:
        self._torch, self._tally = torch, tally
        self._owners: dict[tuple[int, int, int], str] = {}
        self._device_map: dict[str, object] = {}

    def layer(self, top: Node, whole: bool) -> Layer | None:
        name = top.name or "(root)"
        parameters = trainable = 0
        devices: dict[str, int] = {}
        dtypes: dict[str, None] = {}
        offloaded, tied_to = False, None
        for node in top.walk() if whole else [top]:
            for own_name, tensor in self._parameters(node):
                dtypes[dtype_name(tensor)] = None
                parts = pieces(self._torch, tensor)
                self._tally.parameter(node.module, own_name, tensor, parts)
                place = (parts[0].storage, parts[0].offset_bytes, parts[0].bytes) if parts and parts[0].bytes else None
                if place in self._owners:
                    tied_to = tied_to or (self._owners[place] if self._owners[place] != name else None)
                    parts = [piece._replace(bytes=0) for piece in parts]
                else:
                    number = logical_count(self._torch, tensor)
                    parameters += number
                    trainable += number if tensor.requires_grad else 0
                    if place:
                        self._owners[place] = name
                for piece in parts:
                    home = self._offloaded_to(node, own_name) if piece.device == "meta" else None
                    offloaded |= home is not None
                    devices[home or piece.device] = devices.get(home or piece.device, 0) + piece.bytes
        if not dtypes:
            return None
        return Layer(name, top.kind, parameters, trainable, devices, tuple(dtypes), offloaded, tied_to)

    def _parameters(self, node: Node) -> list[tuple[str, Any]]:
        module = node.module()
        if module is None:
            return []
        if isinstance(device_map := module.__dict__.get("hf_device_map"), dict):
            self._device_map.update((joined(node.name, key).rstrip("."), home) for key, home in device_map.items())
        for _, buffer in internals.own_buffers(module):
            self._tally.buffer(pieces(self._torch, buffer))
        return internals.own_parameters(module)

    def _offloaded_to(self, node: Node, own_name: str) -> str | None:
        """Where accelerate keeps the weights of a tensor that it has left on the meta device."""
        path = joined(node.name, own_name)
        while path and path not in self._device_map:
            path = path.rpartition(".")[0]
        if (home := self._device_map.get(path)) in ("cpu", "disk"):
            return str(home)
        return internals.accelerate_offload(node.module(), own_name)
