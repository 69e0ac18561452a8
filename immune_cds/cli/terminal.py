"""Card rendering for the terminal."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console, Group
from rich.markdown import Markdown
from rich.panel import Panel
from rich.text import Text


def print_cards(cards: Iterable[Mapping[str, Any]]) -> None:
    """Print `cards`, which are decoded CDS Hooks JSON."""
    console = Console()
    for card in cards:
        renderables: list[Text | Markdown] = [Text(card["summary"] + "\n", "bold"), Markdown(card["detail"])]
        if suggestions := card.get("suggestions"):
            renderables.append(Text("".join(f"\n[ ] {suggestion['label']}" for suggestion in suggestions)))
        colour = {"info": "blue", "warning": "yellow", "critical": "red"}[card["indicator"]]
        title = f"{card['indicator']} · {card['source']['topic']['display']}"
        console.print(
            Panel(Group(*renderables), title=title, border_style=colour, width=min(console.width, 110))
        )
