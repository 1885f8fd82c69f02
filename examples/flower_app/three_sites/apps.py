"""What Flower runs at the sites and at the coordinator. docs/sites.md has the commands."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

import instep.flower
from three_sites.task import evaluate, make_model, run, train

client_app = instep.flower.client(make_model, train, evaluate)
server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    checkpoint = Path(str(context.run_config["checkpoint"])).expanduser()
    for line in run(instep.flower.Sites(grid), int(context.run_config["rounds"]), checkpoint):
        print(line, flush=True)
