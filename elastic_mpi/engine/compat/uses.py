"""Lists all that the engine uses of Dask, by the module or class that has it.

This module imports no Dask. A test finds the uses that are left out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple


class Used(NamedTuple):
    """The names that the engine uses in one module or class.

    `overrides` are methods that Dask must go on calling, with the arguments that we read. `calls`
    are written as we make them. In both, `name=` is an argument by keyword.
    """

    overrides: Sequence[str] = ()
    calls: Sequence[str] = ()
    attributes: str = ""


Uses = Mapping[str, Used]

_SCHEDULER = "distributed.scheduler:Scheduler"
_BATCHED_SEND = "distributed.batched:BatchedSend"

# A pool cannot run without these.
ESSENTIAL: Uses = {
    _SCHEDULER: Used(
        overrides=[
            "identity()",
            "new_task()",
            "async close(reason=)",
            "async add_worker(comm, extra=, name=, versions=)",
            "handle_worker_status_change(status, worker)",
            "async remove_worker(address, expected=, close=)",
            "close_worker(worker)",
            "async check_worker_ttl()",
            "async restart_workers(workers, timeout=, wait_for_workers=, on_error=)",
            "async register_nanny_plugin(comm, plugin, name, idempotent)",
            "async unregister_nanny_plugin(comm, name)",
            "async broadcast(serializers=)",
            "async replicate(keys, n, workers)",
            "async gather_on_worker(worker_address, who_has)",
            "is_rootish(ts)",
            "decide_worker_non_rootish(ts)",
            "bulk_schedule_unrunnable_after_adding_worker(ws)",
            "check_idle_saturated(ws)",
            "stimulus_queue_slots_maybe_opened(stimulus_id=)",
            "_add_to_processing(ts, ws)",
            "_task_to_msg(ts)",
            "_exit_processing_common(ts)",
            "handle_task_finished(key, worker=)",
            "handle_task_erred(key)",
            "add_replica(ts, ws)",
            "remove_replica(ts, ws)",
            "remove_all_replicas(ts)",
            "request_acquire_replicas(addr, keys, stimulus_id=)",
            "_transition_released_waiting(key, stimulus_id)",
            "_transition_released_forgotten(key)",
            "_transition_memory_released(key)",
            "_transition_waiting_released(key)",
            "_transition_waiting_queued()",
            "_remove_key(key)",
            "async gather(keys, serializers)",
            "async scatter(data, workers, client)",
            "update_data(who_has=)",
            "_create_taskstate_from_graph(actors=, client=, dsk=, keys=, submitting_task=,"
            " span_metadata=, ordered=, global_annotations=, annotations_by_type=)",
            "_find_lost_dependencies(dsk, keys)",
            "_generate_taskstates(keys)",
            "client_desires_keys(keys, client)",
            "client_releases_keys(keys, client)",
            "remove_client(client)",
        ],
        calls=[
            "_transition(key, finish, stimulus_id, cause=, exception=, exception_text=)",
            "_add_to_memory(ts, ws, recommendations, to_clients, type, typename)",
            "_transitions(recommendations, to_clients, to_workers, stimulus_id)",
            "transitions(recommendations, stimulus_id)",
            "send_all(to_clients, to_workers)",
            "worker_send(address, message)",
            "report(message)",
            "client_send(client, message)",
            "handle_task_erred(key, stimulus_id=)",
            "stimulus_task_erred(key=, stimulus_id=, worker=, run_id=, exception=, traceback=)",
            "coerce_hostname(host)",
            "async broadcast(msg=, workers=, on_error=)",
            "async remove_worker(address, stimulus_id=)",
            "handle_worker_status_change(status, ws, stimulus_id)",
            "handle_request_refresh_who_has(keys, address, stimulus_id)",
            "request_acquire_replicas(address, keys, stimulus_id=)",
            "add_keys(worker, keys, stimulus_id)",
            "request_remove_replicas(address, keys, stimulus_id=)",
            "update_data(who_has=, nbytes=, client=)",
            "add_replica(ts, ws)",
            "remove_replica(ts, ws)",
            "client_releases_keys(keys, client)",
            "client_desires_keys(keys, client)",
            "log_worker_event(worker=, topic=, msg=)",
            "workers_list(workers)",
            "check_idle_saturated(ws)",
            "coerce_address(address)",
            "get_comm_cost(ts, ws)",
            "get_who_has(keys)",
            "is_rootish(ts)",
            "valid_workers(ts)",
            "add_resources(worker, resources)",
            "worker_objective(ts, ws)",
            "new_task(key, spec, state)",
            "async update_graph(client=, keys=, expr_ser=, span_metadata=, internal_priority=,"
            " submitting_task=, actors=, stimulus_id=)",
            "async register_scheduler_plugin(plugin, name, idempotent=)",
        ],
        attributes="""
            _comms _event_finished _ongoing_background_tasks aliases allowed_failures client_comms
            clients extensions handlers heartbeat_worker http_server idle_task_count listeners
            nanny_plugins plugins queued rpc running stream_comms stream_handlers task_prefixes
            task_groups tasks total_nthreads unrunnable validate workers worker_plugins
            no_workers_timeout periodic_callbacks WORKER_SATURATION _TRANSITIONS_TABLE""",
    ),
    "distributed.scheduler": Used(
        calls=[
            "heartbeat_interval(workers)",
            "KilledWorker(task, last_worker, allowed_failures)",
            "WorkerState(address=, status=, pid=, name=, nthreads=, memory_limit=,"
            " local_directory=, nanny=, server_id=, scheduler=)",
        ],
        attributes="DEFAULT_EXTENSIONS SchedulerState",
    ),
    "distributed.scheduler:TaskState": Used(
        calls=["get_nbytes()", "set_nbytes(nbytes)"],
        attributes="""
            actor annotations dependencies dependents host_restrictions loose_restrictions nbytes
            prefix processing_on resource_restrictions retries run_id run_spec state type waiters
            who_has who_wants worker_restrictions has_lost_dependencies priority group waiting_on
            exception exception_blame exception_text traceback _queueable""",
    ),
    "distributed.scheduler:TaskGroup": Used(attributes="dependencies name states"),
    "distributed.scheduler:TaskPrefix": Used(attributes="duration_average name states"),
    "distributed.scheduler:ClientState": Used(attributes="client_key wants_what"),
    "distributed.scheduler:WorkerState": Used(
        calls=["add_to_long_running(ts)", "clean()"],
        attributes="""
            executing extra has_what last_seen long_running memory_limit metrics nbytes needs_what
            occupancy processing resources server_id used_resources""",
    ),
    "distributed.collections:HeapSet": Used(calls=["peek()", "sorted()"]),
    "distributed.semaphore:SemaphoreExtension": Used(
        calls=[
            "async acquire(name=, lease_id=)",
            "refresh_leases(lease_ids=)",
            "release(name=, lease_id=)",
            "create(name=, max_leases=, lease_timeout=)",
        ],
        attributes="leases max_leases metrics",
    ),
    "distributed.multi_lock:MultiLockExtension": Used(
        calls=["async acquire(id=)", "release(id=)", "_request_locks(locks, id, count)"],
        attributes="requests",
    ),
    "distributed.queues:QueueExtension": Used(
        calls=[
            "async get(name=, batch=, timeout=)",
            "async put(name=, key=)",
            "future_release(name=, key=, client=)",
            "qsize(name=)",
        ],
        attributes="future_refcount queues",
    ),
    "asyncio:Queue": Used(calls=["_wakeup_next(waiters)"], attributes="_getters _queue"),
    "distributed.event:EventExtension": Used(calls=["async event_wait()"]),
    "distributed.variable:VariableExtension": Used(
        calls=["async get(name=)", "async future_received_confirm(name=, key=, token=, client=)"],
        attributes="waiting",
    ),
    "distributed.active_memory_manager:ActiveMemoryManagerExtension": Used(
        overrides=["_find_dropper(ts, candidates, pending_drop)"]
    ),
    "distributed.shuffle:ShuffleSchedulerPlugin": Used(
        overrides=["remove_worker(scheduler, worker, stimulus_id=)", "_calculate_worker_for(spec)"],
        calls=[
            "_restart_shuffle(id, scheduler, stimulus_id=)",
            "_retrieve_spec(id)",
            "get_or_create(id, key=, worker=)",
        ],
        attributes="_archived_by_stimulus active_shuffles",
    ),
    "distributed.shuffle._core": Used(
        calls=["barrier_key(id)", "id_from_key(key)"], attributes="ShuffleId ShuffleSpec"
    ),
    "distributed.shuffle._core:ShuffleRun": Used(attributes="_disk_buffer"),
    "distributed.shuffle._worker_plugin:_ShuffleRunManager": Used(attributes="_runs"),
    "distributed.shuffle._exceptions": Used(attributes="P2PConsistencyError"),
    "distributed.worker:Worker": Used(
        overrides=[
            "start_http_server()",
            "async _register_with_scheduler()",
            "async handle_scheduler()",
            "async handle_stream(comm)",
            "_get_client()",
            "async plugin_add(plugin, name)",
            "async close(timeout, executor_wait, reason=)",
            "async execute(key)",
            "async get_data(comm, keys, serializers=)",
            "async gather_dep(worker, to_gather, total_nbytes)",
            "batched_send(msg)",
        ],
        calls=[
            "handle_stimulus(event)",
            "_send_worker_status_change(stimulus_id)",
            "async get_metrics()",
            "async get_startup_information()",
        ],
        attributes="""
            _client _workdir batched_stream connection_args contact_address memory_manager rpc
            service_ports startup_information state stream_handlers""",
    ),
    "distributed.diskutils:WorkDir": Used(attributes="dir_path"),
    "distributed.spans:SpansSchedulerExtension": Used(attributes="spans"),
    "distributed.spans:SpansWorkerExtension": Used(calls=["heartbeat()"]),
    "distributed.versions": Used(calls=["get_versions()"]),
    "distributed.worker": Used(calls=["async get_data_from_worker(rpc, keys, address)"]),
    "distributed.worker_memory:WorkerMemoryManager": Used(attributes="memory_pause_fraction"),
    "distributed.worker_state_machine": Used(
        calls=[
            "FreeKeysEvent(keys=, stimulus_id=)",
            "RescheduleEvent(key=, stimulus_id=)",
            "GatherDepSuccessEvent(worker=, total_nbytes=, data=, stimulus_id=)",
        ],
        attributes="ComputeTaskEvent GatherDepNetworkFailureEvent StateMachineEvent",
    ),
    "distributed.worker_state_machine:WorkerState": Used(
        attributes="all_running_tasks executing in_flight_tasks long_running tasks total_resources"
    ),
    "distributed.worker_state_machine:TaskState": Used(
        attributes="dependencies nbytes run_id run_spec state"
    ),
    _BATCHED_SEND: Used(calls=["abort()", "send(message)", "start(comm)"]),
    "distributed.comm.tcp:TCP": Used(
        overrides=[
            "async read()",
            "async write(msg)",
            "handshake_info()",
            "close()",
            "abort()",
            "closed()",
        ],
        calls=["__init__(stream, local_address, peer_address, deserialize)"],
        attributes="_finalizer stream",
    ),
    "distributed.comm.tcp:TCPListener": Used(
        overrides=[
            "async _prepare_stream(stream, address)",
            "async on_connection(comm)",
            "async start()",
            "stop()",
        ],
        attributes="prefix tcp_server",
    ),
    "distributed.comm.tcp:TCPConnector": Used(
        overrides=["async connect(address)"], attributes="client comm_class prefix"
    ),
    "distributed.comm.tcp:BaseTCPBackend": Used(),
    "distributed.comm.tcp:TCPBackend": Used(attributes="_connector_class _listener_class"),
    "distributed.comm.tcp": Used(
        calls=["get_stream_address(stream)"], attributes="MAX_BUFFER_SIZE"
    ),
    "distributed.comm.core": Used(
        calls=["async connect(address, handshake_overrides=)"],
        attributes="CommClosedError FatalCommClosedError",
    ),
    "distributed.comm.core:Comm": Used(attributes="local_info remote_info"),
    "distributed.comm.utils": Used(calls=["async from_frames(frames)"]),
    "distributed.protocol.serialize": Used(calls=["ToPickle(value)"]),
    "distributed.sizeof": Used(calls=["safe_sizeof(value)"]),
    "distributed.comm.addressing": Used(
        calls=["parse_host_port(address)", "unparse_host_port(host, port)"]
    ),
    "distributed.core": Used(
        calls=[
            "error_message(error, status=)",
            "async send_recv(comm, op=, serializers=, deserializers=)",
        ],
        attributes="Server Status rpc",
    ),
    "distributed.core:PooledRPCCall": Used(
        overrides=["__getattr__(key)"], attributes="addr deserializers pool serializers"
    ),
    "distributed.core:ConnectionPool": Used(
        calls=["async connect(address)", "remove(address)", "reuse(address, comm)"],
        attributes="_connecting _instances connection_args occupied server status",
    ),
    "distributed.client:Client": Used(
        calls=["_send_to_scheduler(message)"],
        attributes="_instances _timeout futures loop rpc scheduler scheduler_file status",
    ),
    "distributed.client:FutureState": Used(attributes="exception status traceback"),
    "distributed.utils": Used(
        calls=[
            "get_ip(host)",
            "import_term(name)",
            "iscoroutinefunction(f)",
            "in_async_call(loop)",
            "sync(loop, call)",
        ]
    ),
    "distributed.protocol": Used(
        calls=[
            "dumps(value, on_error=)",
            "loads(frames, deserialize=)",
            "serialize(value, serializers=, on_error=)",
            "deserialize(header, frames)",
        ],
        attributes="Serialized dask_serialize pickle to_serialize",
    ),
    "dask._task_spec": Used(
        attributes="Alias DataNode Dict GraphNode NestedContainer TaskRef _execute_subgraph"
    ),
    "dask._task_spec:Task": Used(attributes="args func is_coro kwargs"),
    "dask.tokenize": Used(calls=["_normalize_pickle(value)"]),
    "dask.utils": Used(attributes="apply funcname is_dataframe_like key_split parse_timedelta"),
}

# Only `ElasticCluster` needs these.
FOR_CLUSTER: Uses = {
    "distributed.deploy.cluster:Cluster": Used(
        overrides=[
            "close(timeout)",
            "async _start()",
            "async _close()",
            "_repr_html_(cluster_status)",
            "_update_worker_status()",
            "async _wait_for_workers(n_workers, timeout)",
            "_widget()",
            "__await__()",
        ],
        calls=["__init__(asynchronous=, loop=, name=, quiet=)"],
        attributes="_loop_runner scheduler_comm scheduler_info",
    ),
    "distributed.exceptions": Used(calls=["WorkerStartTimeoutError(running, wanted, seconds)"]),
    "distributed.objects": Used(attributes="SchedulerInfo"),
    "distributed.utils": Used(calls=["silence_logging_cmgr(level)"], attributes="NoOpAwaitable"),
}


class Patch(StrEnum):
    """An optimisation that a pool can do without, by falling back to Dask's own way.

    `ELASTIC_MPI_WITHOUT` turns off those that it names, so that a benchmark can show what they buy.
    """

    LATE_NUMPY = "late-numpy"  # NumPy is imported on first use, once its threads are limited.
    SHARED_VERSIONS = "shared-versions"  # Packages are compared once for each distinct set.
    BATCHED_DEPARTURES = "batched-departures"  # Workers hear of many departures in one message.
    EVENT_CLEANUP = "event-cleanup"  # A departed worker's event log is forgotten.
    PREFETCH = "prefetch"  # A worker is given many quick tasks at once.
    QUEUE_CHOICE = "queue-choice"  # The least loaded worker is found without a walk over all.
    SILENT_RECALL = "silent-recall"  # A task can leave a worker that holds the GIL.
    FILE_SHUFFLES = "file-shuffles"  # Shuffles go through the state folder.
    FUSED_TIMEOUTS = "fused-timeouts"  # A `timeout` annotation survives the fusion of its step.


_QUEUE: Uses = {_SCHEDULER: Used(overrides=["decide_worker_rootish_queuing_enabled()"])}

PATCHES: Mapping[Patch, Uses] = {
    Patch.LATE_NUMPY: {"distributed.protocol.utils": Used(calls=["host_array(size)"])},
    Patch.SHARED_VERSIONS: {
        "distributed.versions": Used(overrides=["error_message(scheduler, workers)"])
    },
    Patch.BATCHED_DEPARTURES: {_SCHEDULER: Used(overrides=["worker_send(worker, msg)"])},
    Patch.EVENT_CLEANUP: {
        _SCHEDULER: Used(attributes="_broker total_nthreads_history"),
        "distributed.spans:Span": Used(attributes="_total_nthreads_offset"),
        "distributed.broker:Broker": Used(attributes="_topics"),
    },
    Patch.PREFETCH: {**_QUEUE, "distributed.collections:HeapSet": Used(calls=["peek()"])},
    Patch.QUEUE_CHOICE: _QUEUE,
    Patch.SILENT_RECALL: {
        _BATCHED_SEND: Used(attributes="buffer comm serializers"),
        "distributed.comm.core:Comm": Used(attributes="allow_offload"),
        "tornado.iostream:BaseIOStream": Used(calls=["reading()"], attributes="_read_buffer_size"),
    },
    Patch.FUSED_TIMEOUTS: {
        "distributed.scheduler": Used(overrides=["_materialize_graph(expr)"]),
        "dask._expr:HLGExpr": Used(attributes="hlg"),
        "dask.highlevelgraph:Layer": Used(calls=["get_output_keys()"], attributes="annotations"),
    },
    Patch.FILE_SHUFFLES: {
        "distributed.shuffle:ShuffleWorkerPlugin": Used(
            calls=[
                "add_partition(data, partition_id, id)",
                "barrier(id, run_ids)",
                "get_output_partition(id, run_id, partition_id)",
            ]
        ),
        "distributed.shuffle._arrow": Used(
            calls=["convert_shards(tables, meta, column, drop_column)"],
            attributes="_INPUT_PARTITION_ID_COLUMN",
        ),
        "distributed.shuffle._exceptions": Used(attributes="ShuffleClosedError"),
        "distributed.shuffle._pickle": Used(
            calls=["pickle_bytelist(value)", "unpickle_bytestream(data)"]
        ),
        "distributed.shuffle._rechunk": Used(
            calls=["convert_chunk(shards)", "split_axes(old, new)"], attributes="ArrayRechunkSpec"
        ),
        "distributed.shuffle._shuffle": Used(attributes="DataFrameShuffleSpec"),
        "distributed.worker:Worker": Used(attributes="extensions"),
    },
}
