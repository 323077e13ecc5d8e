"""The work. Each workload checks its results, and returns what must be held until it is done."""

import csv
import subprocess
import sys
import time
from pathlib import Path

import dask
from distributed import KilledWorker, as_completed

from chaoslib import effects, ledger, tasks
from chaoslib.checks import expect

# With no coordinator and no standby `map` would start a pool. With these flags it refuses instead.
NO_POOL_OF_ITS_OWN = ("--sbatch", "no-such-script")
NO_POOL = "no-such-script"


def hold(futures, wanted):
    """Check each result as it comes, and again at the end. `futures` maps to tasks' names."""
    for future, name in futures.items():  # the loop below may be waiting for another's value
        future.add_done_callback(lambda _, name=name: ledger.write("held", task=name))
    for future in as_completed(futures):
        expect(futures[future], future.result(), wanted[futures[future]])
    for future, name in futures.items():
        expect(name, future.result(), wanted[name])
    return futures


def sweep(client, name, random, sizes=(32,)):
    names = [f"{name}.{index}" for index in range(16)]
    seconds = [round(random.uniform(0.05, 0.8), 2) for _ in names]
    chosen = random.choices(sizes, k=len(names))
    futures = client.map(tasks.work, names, seconds, chosen)
    wanted = {name: tasks.value_of(name, size) for name, size in zip(names, chosen, strict=True)}
    return hold(dict(zip(futures, names, strict=True)), wanted)


def bulky_sweep(client, name, random):
    return sweep(client, name, random, sizes=(100_000, 1_000_000, 3_000_000))


def tiny_tasks(client, name, random):
    names = [f"{name}.{index}" for index in range(200)]
    # A few slow ones, to catch a deep prefetch with tasks in its queue.
    seconds = [1.0 if random.random() < 0.02 else 0.0 for _ in names]
    futures = client.map(tasks.work, names, seconds)
    return hold(dict(zip(futures, names, strict=True)), {n: tasks.value_of(n) for n in names})


def web(client, name, random):
    """Futures that depend on each other and on scattered data."""
    values = [tasks.value_of(f"{name}.input{index}") for index in range(3)]
    inputs = list(zip(client.scatter(values), values, strict=True))
    futures, wanted = {}, {}
    for task in (f"{name}.{index}" for index in range(24)):
        chosen, their_values = zip(*random.sample(inputs, 2), strict=True)
        future = client.submit(tasks.combine, task, *chosen, tasks.value_of(task))
        futures[future], wanted[task] = task, tasks.digest([*their_values, tasks.value_of(task)])
        inputs.append((future, wanted[task]))
    return hold(futures, wanted), inputs


def tree(client, name, random):
    names = [f"{name}.{index}" for index in range(16)]
    nodes = [dask.delayed(tasks.work)(leaf, random.uniform(0.1, 0.6)) for leaf in names]
    values = [tasks.value_of(leaf) for leaf in names]
    while len(nodes) > 1:
        pairs = range(0, len(nodes), 2)
        join = dask.delayed(tasks.combine)
        nodes = [join(f"{name}.join{len(nodes)}.{i}", *nodes[i : i + 2]) for i in pairs]
        values = [tasks.digest(values[i : i + 2]) for i in pairs]
    expect(name, nodes[0].compute(), values[0])


def programs(client, name, random):
    names = [f"{name}.{index}" for index in range(10)]
    futures = client.map(tasks.call_program, names, [random.choice((0.3, 1)) for _ in names])
    return hold(dict(zip(futures, names, strict=True)), {name: name for name in names})


def checkpoints(client, name, random):
    wanted, steps = {}, random.randint(6, 12)
    for task in (f"{name}.{index}" for index in range(3)):
        wanted[task] = tasks.value_of(task)
        for _ in range(steps):
            wanted[task] = tasks.digest([wanted[task]])
    return hold({client.submit(tasks.iterate, task, steps): task for task in wanted}, wanted)


def real_faults(client, name, random):
    """The guilty fail, each in its own way, among innocents that do not."""
    crashing = client.submit(tasks.guilty_of_crashing, f"{name}.guilty")
    raising = client.submit(tasks.guilty_of_raising, name, retries=1)
    innocents = sweep(client, name, random)
    expect(f"{name}'s exception", repr(raising.exception()), repr(ValueError(name)))
    expect(f"{name}'s crash", isinstance(crashing.exception(), KilledWorker), True)
    return innocents


def random_graph(client, name, random):
    """Slow and instant, small and large, in any shape. The client holds only a few of them."""
    nodes, values, unused = [], [], set()
    for number in range(40):
        task, size = f"{name}.{number}", random.choice((32, 32, 32, 8_000, 400_000, 2_000_000))
        inputs = random.sample(range(number), min(number, random.choice((0, 1, 1, 2, 3))))
        arguments = task, random.choice((0, 0.15, 0.3)), size, *(nodes[n] for n in inputs)
        nodes.append(dask.delayed(tasks.derive)(*arguments, dask_key_name=f"node-{task}"))
        values.append(tasks.derived(task, size, [values[n] for n in inputs]))
        unused = unused - set(inputs) | {number}
    wanted = {f"{name}.{n}": n for n in range(len(nodes)) if n in unused or random.random() < 0.1}
    futures = client.compute([nodes[n] for n in wanted.values()])
    answers = {task: values[n] for task, n in wanted.items()}
    return hold(dict(zip(futures, wanted, strict=True)), answers)


def locks(client, name, random):
    names = [f"{name}.{index}" for index in range(16)]
    kinds = random.choices(("Lock", "Semaphore", "MultiLock"), k=len(names))
    futures = client.map(tasks.work_under_lock, names, kinds, lock=name)
    return hold(dict(zip(futures, names, strict=True)), {n: tasks.value_of(n) for n in names})


def forks(client, name, random):
    names = [f"{name}.{index}" for index in range(12)]
    calls = random.choices((tasks.fork_a_pool, tasks.fork_a_child), k=len(names))
    futures = {client.submit(call, task): task for call, task in zip(calls, names, strict=True)}
    return hold(futures, {task: tasks.value_of(task) for task in names})


def wide_tasks(client, name, random):
    """Among narrow ones, from which their ranks must be withheld."""
    names = [f"{name}.wide{index}" for index in range(4)]
    with dask.annotate(ranks=2):
        futures = client.map(tasks.call_mpi_program, names)
    narrow = sweep(client, name, random)
    return narrow, hold(dict(zip(futures, names, strict=True)), {n: [n, n] for n in names})


def command_sweep(client, name, random):
    """Run again after the client's death, `map` goes on from its output folder."""
    names, out = [f"{name}.{index}" for index in range(24)], Path(name)
    argv = [sys.executable, "-m", "elastic_mpi", "map", "--grid", f"name={','.join(names)}"]
    argv += ["--scheduler-file", client.scheduler_file, "--out", out, *NO_POOL_OF_ITS_OWN]
    argv += ["--keep-finished"]  # the round's own files change in the start folder
    argv += ["--", "bash", Path(__file__).with_name("row.sh"), "{name}", "{dir}"]
    while (done := subprocess.run(argv, capture_output=True, text=True)).returncode:
        if NO_POOL not in done.stderr:
            raise AssertionError(f"map exited with {done.returncode}: {done.stderr}")
        time.sleep(0.5)
    with (out / "results.csv").open() as table:
        rows = list(csv.DictReader(table))
    expect(name, [(row["name"], row["state"]) for row in rows], [(n, "succeeded") for n in names])
    for number, row in enumerate(names, 1):
        found = [(out / str(number) / file).read_text() for file in ("stdout", "answer")]
        expect(row, found, [f"{row}\n"] * 2)


def rechunk(client, name, random):
    import dask.array
    import numpy

    data = numpy.random.default_rng(random.getrandbits(32)).integers(1000, size=(60, 60))
    rows = dask.array.from_array(data, chunks=(6, -1))
    rows = rows.map_blocks(tasks.delay_block, f"{name}.in", meta=data)
    columns = rows.rechunk((-1, 6), method="p2p")
    found = columns.map_blocks(tasks.delay_block, f"{name}.out", meta=data).compute()
    expect(name, found.tolist(), data.tolist())


def shuffle(client, name, random):
    data = _table(random, "row")
    frame = _slow_frame(data, f"{name}.in").shuffle("key", shuffle_method="p2p")
    found = _slowed(frame, f"{name}.out").compute().sort_values("row")
    expect(name, found.values.tolist(), data.values.tolist())


def join(client, name, random):
    left, right, how = _table(random, "x"), _table(random, "y"), random.choice(("inner", "left"))
    frames = _slow_frame(left, f"{name}.left"), _slow_frame(right, f"{name}.right")
    joined = frames[0].merge(frames[1], on="key", how=how, shuffle_method="p2p", broadcast=False)
    found, wanted = _slowed(joined, f"{name}.out").compute(), left.merge(right, on="key", how=how)
    expect(name, *(sorted(each.fillna(-1).values.tolist()) for each in (found, wanted)))


def one_csv_file(client, name, random):
    data, path = _table(random, "row"), Path(f"{name}.csv").resolve()
    _slow_frame(data, name).to_csv(path, single_file=True, index=False)
    expect(name, path.read_text(), data.to_csv(index=False))
    ledger.write("wrote", path=str(path), text=path.read_text())


def _table(random, column):
    import pandas

    return pandas.DataFrame({"key": random.choices(range(400), k=600), column: range(600)})


def _slow_frame(table, name):
    import dask.dataframe

    return _slowed(dask.dataframe.from_pandas(table, 8), name)


def _slowed(frame, name):
    return frame.map_partitions(tasks.delay_partition, name, meta=frame.dtypes.to_dict())


def workloads_for(kind):
    if kind.has_collections:
        return [rechunk, shuffle, join, join, random_graph, one_csv_file, effects.random_values]
    if kind.has_wide_tasks:
        return [
            wide_tasks,
            wide_tasks,
            random_graph,
            locks,
            forks,
            command_sweep,
            effects.shared_files,
        ]
    chosen = [sweep, bulky_sweep, tiny_tasks, tree, programs, checkpoints, real_faults]
    chosen += [random_graph, random_graph, locks, forks, command_sweep]
    chosen += [effects.random_values, effects.changes_in_place]
    chosen += [effects.local_files, effects.shared_files]
    # Scattered data cannot be computed again, so without a disk its loss is no broken promise.
    return chosen if kind.has_disk_faults else [*chosen, web, effects.changes_to_scattered_data]
