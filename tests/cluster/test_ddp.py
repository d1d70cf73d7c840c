"""A default `Dataset` under real DistributedDataParallel processes, which connect through sockets."""

import json

import pytest

pytest.importorskip("torch")

TRAINING = """
    import datetime, json, os, sys
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader
    from mmreplay.torch import Dataset

    def train(rank, store, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        patience = datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", f"file://{folder}/group", patience, world_size=2, rank=rank)
        model, epochs = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), []
        for workers in (0, 2, 1 + rank):
            context = "fork" if workers else None
            loader = DataLoader(Dataset(store, 8), None, num_workers=workers, multiprocessing_context=context)
            batches = []
            for batch in loader:
                model(batch["reward"][:, None]).sum().backward()
                batches.append(batch["id"].tolist())
            epochs.append((len(loader), batches))
        with open(f"{folder}/{rank}.json", "w") as file:
            json.dump(epochs, file)
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(train, tuple(sys.argv[1:]), 2, start_method="fork")
"""


def test_both_ranks_finish_each_epoch_though_one_has_a_step_more(make, fill, run_python, tmp_path):
    fill(buffer := make(), 49)
    run_python(TRAINING, buffer.path, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert len(ranks[0]) == 3
    for (length, first), (other_length, second) in zip(*ranks, strict=True):
        assert length == other_length == len(first) == len(second) == 4
        assert sorted(id for ids in first + second for id in ids) == list(range(49))
