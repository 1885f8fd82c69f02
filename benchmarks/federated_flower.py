"""Flower's side of federated_speed.py, which starts it in Flower's own environment."""

import json
import sys
import time
from pathlib import Path

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

import federated_task as task


def main(result: Path, data: str, rounds: int, epochs: int, cores: int) -> None:
    client, server = ClientApp(), ServerApp()

    @client.train()
    def train(message: Message, context: Context) -> Message:
        model = task.new_model()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        weight = task.train(model, int(context.node_config["partition-id"]), data, epochs)
        metrics = MetricRecord({"num-examples": weight})
        reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(reply, reply_to=message)

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        model = task.new_model()
        strategy = FedAvg(
            fraction_train=task.PER_ROUND / task.CLIENTS,
            fraction_evaluate=0,
            min_train_nodes=task.PER_ROUND,
            min_available_nodes=task.CLIENTS,
        )
        # Untimed rounds start Ray's workers and load their data.
        strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=3)
        start = time.perf_counter()
        outcome = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=rounds)
        seconds = time.perf_counter() - start
        model.load_state_dict(outcome.arrays.to_torch_state_dict())
        result.write_text(json.dumps([seconds, task.accuracy(model, data)]))

    resources = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"num_cpus": cores},
    }
    run_simulation(server, client, task.CLIENTS, backend_config=resources)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
