"""Fine-tunes a pretrained language model, sharded, to the same bits on any number of ranks.

    torchrun --nproc-per-node 3 examples/sharded_language_model.py --stop-after 2
    torchrun --nproc-per-node 2 examples/sharded_language_model.py
    python examples/sharded_language_model.py --checkpoint alone

The second goes on where the first stopped, and prints the checksum of the third, whose model is
whole. The text is Python's own reference, unless you name a file. It needs instep[transformers].
"""

import argparse
import os
import signal
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import instep


def checksum(model: torch.nn.Module) -> int:
    """Collective. It gathers one tensor at a time."""
    total = 0
    for each in model.state_dict().values():
        whole = each.full_tensor() if hasattr(each, "full_tensor") else each
        total = zlib.crc32(whole.cpu().contiguous().numpy(), total)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="a file in UTF-8")
    parser.add_argument("--checkpoint", type=Path, default=Path("language-model"))
    parser.add_argument("--samples", type=int, default=24, help="of 32 tokens each")
    parser.add_argument("--stop-after", type=int, metavar="STEPS", help="as if pre-empted")
    args = parser.parse_args()

    torch.set_num_threads(1)  # The bits depend on it, and torchrun's choice on the ranks.
    instep.init()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    text = args.text.read_text("utf-8-sig") if args.text else topics["execmodel"]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    data = tokens.unfold(0, 32, 32)[: args.samples]

    model = AutoModelForCausalLM.from_pretrained(args.model).train()
    if instep.world_size() > 1:
        for each in model.modules():
            if type(each).__name__ in model._no_split_modules:
                fully_shard(each)
        fully_shard(model)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=5e-5)
    steps = instep.Steps(data, global_batch_size=6, micro_batch_size=1, shuffle=True, seed=0)

    for _ in steps.epochs(1, {"model": model, "optimizer": optimizer}, args.checkpoint):
        for number, step in enumerate(steps, 1):
            loss = step.backward(model, lambda x: model(x.to(device), labels=x.to(device)).loss)
            norm = instep.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if instep.rank() == 0:
                print(f"loss {loss:.4f}, gradient norm {norm:.4f}", flush=True)
            if number == args.stop_after:
                os.kill(os.getpid(), signal.SIGTERM)

    total = checksum(model)
    if instep.rank() == 0:
        print(f"checksum {total:08x}")


if __name__ == "__main__":
    main()
