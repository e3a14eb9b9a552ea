"""`tensorwire demo`: trains a small digit classifier through HTTP."""

from __future__ import annotations

import time
from typing import Annotated

import numpy as np
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from .._demo.digits import load_digits
from .._demo.network import EPOCHS, Network
from .._session.connect import connect
from .engines import advise_on_drivers
from .options import Engine, Token, Url, console, server_at

Seed = Annotated[int, typer.Option(min=0, help="Chooses the held-out images, the first weights and the dropout.")]


def demo(url: Url = None, token: Token = None, engine: Engine = "auto", seed: Seed = 0) -> None:
    """Train a small residual CNN on handwritten digits, through HTTP."""
    random = np.random.default_rng(seed)
    training, held_out = load_digits(random)
    with server_at(url, token) as server, connect(server.url, token=server.token, engine=engine) as session:
        console.print(f"Training on {len(training.labels):,} handwritten digits, on {session.engine} at {server.url}")
        start = time.perf_counter()
        columns = (TextColumn("epoch"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
        with Progress(*columns, console=console) as progress:
            task = progress.add_task("building the program", total=EPOCHS)
            session.seed(seed)
            network = Network(session, random)
            for loss in network.train(training):
                progress.update(task, advance=1, description=f"loss {loss:.3f}")
        correct = network.predict(held_out.images).numpy().argmax(axis=1) == held_out.labels
        console.print(
            f"Accuracy on held-out images: {correct.mean():.1%} ({correct.sum()} of {len(correct)}), "
            f"after {time.perf_counter() - start:.1f} s"
        )
        console.print("Digits: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0")
        advise_on_drivers(server)
