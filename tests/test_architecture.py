"""The package has the shape that docs/contributing/architecture.md describes."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]


def test_no_modules_import_each_other_in_a_circle_even_for_types():
    graph = grimp.build_graph("tuiwatch", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules


def test_every_path_on_the_architecture_page_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/contributing/architecture.md").read_text())
    assert len(paths) > 50
    assert [path for path in paths if not ((ROOT / "tuiwatch" / path).exists() or (ROOT / path).exists())] == []
