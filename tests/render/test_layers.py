from dataclasses import replace

from support.commands import MIB
from support.frames import layer, mixture, weight
from tuiwatch.model.layers import Model
from tuiwatch.render.panes.layers import layer_map
from tuiwatch.render.text import plain_text


def shown(*layers, width=120):
    return plain_text(layer_map([Model("Net", layers)], width), width)


def words(text, start):
    return next(line for line in text.splitlines() if line.startswith(start)).split()


def test_aliases_notes_and_several_models_are_told_and_small_buffers_only_totalled():
    text = plain_text(layer_map([mixture(), replace(mixture(), name="Other", note="Compiled\x1b")], 80), 80)
    assert all(part in text for part in ("head is tied to embed", "buffers <0.01", "Layers, Other", "Compiled\\e"))
    assert not any(part in text for part in ("rotary", "Grads", "Optim", "Kept"))


def test_a_large_buffer_is_labelled_and_is_no_weight():
    text = shown(layer("mask", weight("mask", buffer=True, parameters=0)))
    assert "buffers 2.00 MiB" in text and "trainable, 0.00 MiB, buffers 2.00" in text


def test_a_range_sums_what_is_kept_and_shows_the_largest_transient():
    trained = weight("w", gradient_bytes=2 * MIB, optimizer_bytes=4 * MIB)
    kept = enumerate((10, 11, 12, 90))
    text = shown(*(layer(f"h.{n}", trained, kept_bytes=k * MIB, transient_bytes=2 * k * MIB) for n, k in kept))
    assert words(text, "h.0-2")[-6:-1] == ["6.00", "6.00", "12.00", "33.00", "24.00"]
    assert "90.00" in words(text, "h.3")


def test_a_quantized_layer_with_adapters_shows_both_dtypes_and_what_trains():
    parts = weight("base", dtype="nf4", trainable=False), weight("lora_A", (8, 1024), dtype="float32")
    assert {"nf4+fp32", "8,192"} <= set(words(shown(layer("h", *parts), width=80), "h "))


def test_a_split_layer_shows_each_device_and_each_device_lists_its_layers():
    split = layer("h.2", weight("a"), weight("b", device="cuda:1"))
    text = shown(
        layer("h.0", weight("a")), layer("h.1", weight("a")), split, layer("out", weight("a", device="cuda:1"))
    )
    assert "cuda:0,1" in text and "cuda:0 2.00, cuda:1 2.00 MiB" in text
    assert words(text, "cuda:0")[1:] == ["h.0-2", "6.00"]
    assert words(text, "cuda:1")[1:] == ["h.2,", "out", "4.00"]
