"""Draws groups of bars as SVG, each group scaled to its fastest layout."""
from html import escape

ROW, LEFT, WIDTH = 18, 170, 440


def draw(groups):
    parts, y = [], 8
    for work, speeds in groups.items():
        y += ROW + 6
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(work)}</text>')
        for layout, speed in speeds.items():
            y += ROW
            share = speed / max(speeds.values())
            colour = "#1f6feb" if layout == "prefixroute" else "#adb5bd"
            parts += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{escape(layout)}</text>',
                f'<rect x="{LEFT}" y="{y - 11}" width="{WIDTH * share:.0f}" height="13" '
                f'fill="{colour}"/>',
                f'<text x="{LEFT + WIDTH * share + 6:.0f}" y="{y}">{share:.0%}</text>']
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 60}" height="{y + 16}" '
        'font-family="sans-serif" font-size="13">',
        "<title>Speed as a share of the fastest layout</title>",
        '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
