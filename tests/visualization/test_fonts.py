import numpy as np
import pytest
import torch
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from detectors.visualization.draw import draw_boxes_pil, find_font


def draw_caption(name, font=None):
    find_font.cache_clear()
    boxes, labels = torch.tensor([[5.0, 30, 90, 60]]), torch.tensor([0])
    return draw_boxes_pil(np.zeros((64, 128, 3), np.uint8), boxes, labels, [name], font_file=font)


@pytest.fixture
def cjk_font(tmp_path):
    """A font in which the glyphs of 口罩 are triangles."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((400, 800))
    pen.lineTo((800, 0))
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "shape"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, "口罩 0."), "shape"))
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "shape": pen.glyph()})
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "shape"], (900, 0)))
    builder.setupHorizontalHeader(ascent=900, descent=-200)
    builder.setupNameTable({"familyName": "Shapes", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(tmp_path / "shapes.ttf")
    return tmp_path / "shapes.ttf"


def test_installed_or_configured_font_with_the_glyphs_is_used(cjk_font, monkeypatch):
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [])
    expected = draw_caption("口罩", cjk_font)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(cjk_font)])
    assert draw_caption("口罩") == expected != draw_caption("class 0")


def test_missing_glyphs_fall_back_to_class_index_with_warning(monkeypatch, caplog):
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [])
    assert draw_caption("口罩") == draw_caption("class 0") and "font=FILE" in caplog.text
