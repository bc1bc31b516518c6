"""DGL-KE 0.1.2, with a process of one thread on each core, which is how its CPU recipes run."""

import re
import subprocess
import sys

import numpy as np
from workload import BATCH, FLOATS, GAMMA, LEARNING_RATES, NEGATIVES, Snapshots, main, triples

NAMES = {"complex": "ComplEx", "distmult": "DistMult", "transe_l2": "TransE_l2", "rotate": "RotatE"}
RANKED_SHARE = 0.1
RECIPE = "transe_l2", "--hidden_dim 100 -g 6 -adv -a 4 -rc 0 --lr 0.1 --neg_sample_size 100"


def flags(job, more):
    width = f"{FLOATS // 2} -de" if job.model == "rotate" else FLOATS
    words = (
        f"--model_name {NAMES[job.model]} --hidden_dim {width} --batch_size {BATCH} --neg_sample_size {NEGATIVES} "
        f"--lr {LEARNING_RATES[job.model]} --num_proc {job.threads} --num_thread 1 --no_save_emb --dataset bench "
        f"--format udd_hrt --data_files entities.txt relations.txt train.txt valid.txt test.txt {more}"
    )
    return [*words.split(), "--data_path", str(job.folder), "--save_path", str(job.scratch)]


def output(job, more):
    command = [sys.executable, "-u", "-W", "ignore", "-m", "dglke.train", *flags(job, f"-g {GAMMA} -rc 0 {more}")]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def train(job):
    window = max(1, round(job.effort * (1 if job.model == "rotate" else 20)))
    text, rate = output(job, f"--max_step {4 * window} -log {window}"), 0.0
    for process in range(job.threads):
        seconds = re.findall(rf"\[proc {process}\]\[Train\] \d+ steps take ([\d.]+)", text)
        rate += window * BATCH / np.median([float(value) for value in seconds[1:]])  # The first warms up.
    return {"triples_per_second": rate}


def rank(job):
    """Its graph of known triples is built before its clock starts."""
    text = output(job, f"--max_step 1 --test --eval_percent {min(1, RANKED_SHARE * job.effort)} --batch_size_eval 16")
    share = int(re.search(r"\|test\|: (\d+)", text).group(1)) / len(triples(job, "test"))
    return {"seconds": float(re.search(r"testing takes ([\d.]+)", text).group(1)) / share, "share": share}


def quality(job):
    """With the best of a few recipes on FB15k-237. The first process looks at the clock at each batch."""
    import dglke.train
    import dglke.train_pytorch

    job.model, recipe = vars(job).get("recipe", RECIPE)
    snapshots, train_alone = Snapshots(job, job.model), dglke.train_pytorch.train

    def tables(model):
        relations = model.relation_emb.emb.numpy()
        signs = {"complex": [1, -1], "distmult": [1, 1], "transe_l2": [-1, -1]}[job.model]
        return (
            model.entity_emb.emb.numpy(),
            relations,
            relations * np.repeat(np.float32(signs), relations.shape[1] // 2),
        )

    def watched(batches, model):
        while True:
            snapshots.offer(lambda: tables(model))
            yield next(batches)

    def train_watched(args, model, batches, valid=None, rank=0, *more, **named):
        train_alone(args, model, batches if rank else watched(batches, model), valid, rank, *more, **named)

    dglke.train.train = dglke.train_pytorch.train = train_watched
    sys.argv[1:] = flags(job, f"{recipe} --max_step 1000000000")
    dglke.train.main()


if __name__ == "__main__":
    main(train, rank, quality)
