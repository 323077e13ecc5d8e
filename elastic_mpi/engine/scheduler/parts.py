"""Makes the scheduler's parts, and hands each those that it uses.

A part gets the scheduler as Dask's own class, so the type checker sees to it that none reaches a
sibling that way. Each is made from earlier ones only.
"""

from __future__ import annotations

from dataclasses import dataclass

from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.failover.handover import Members
from elastic_mpi.core.fleet.backlog import Backlog
from elastic_mpi.core.progress.present import Present
from elastic_mpi.core.results.ledger import Ledger
from elastic_mpi.engine.carried import CarriedArguments
from elastic_mpi.engine.scheduler.attempts.checkpoint_calls import CheckpointCalls
from elastic_mpi.engine.scheduler.attempts.consistency import Consistency
from elastic_mpi.engine.scheduler.attempts.dispatch import Dispatch
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.attempts.forecasts import Forecasts
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.attempts.outcomes import Outcomes
from elastic_mpi.engine.scheduler.attempts.progress import Progress
from elastic_mpi.engine.scheduler.attempts.replacements import Replacements
from elastic_mpi.engine.scheduler.attempts.scratch_folders import ScratchFolders
from elastic_mpi.engine.scheduler.attempts.timeouts import Timeouts
from elastic_mpi.engine.scheduler.clients.callers import Callers
from elastic_mpi.engine.scheduler.clients.children import Children
from elastic_mpi.engine.scheduler.clients.claims import Claims
from elastic_mpi.engine.scheduler.clients.coordination import Coordination
from elastic_mpi.engine.scheduler.clients.links import Links
from elastic_mpi.engine.scheduler.clients.snapshots import Snapshots
from elastic_mpi.engine.scheduler.clients.taken_items import TakenItems
from elastic_mpi.engine.scheduler.commands.backlog import needs, offers
from elastic_mpi.engine.scheduler.commands.cancelling import Cancelling
from elastic_mpi.engine.scheduler.commands.stall_watch import StallWatch
from elastic_mpi.engine.scheduler.commands.task_rows import TaskRows
from elastic_mpi.engine.scheduler.commands.task_search import TaskSearch
from elastic_mpi.engine.scheduler.commands.waits import Waits
from elastic_mpi.engine.scheduler.failover.graph_acks import GraphAcks
from elastic_mpi.engine.scheduler.failover.lost_state import LostState
from elastic_mpi.engine.scheduler.failover.notes import HandoverNotes, Predecessor, any_may_live
from elastic_mpi.engine.scheduler.failover.plugins import LastingPlugins
from elastic_mpi.engine.scheduler.failover.reconciler import Reconciler
from elastic_mpi.engine.scheduler.failover.recovered import RecoveredWork
from elastic_mpi.engine.scheduler.failover.replays import Replays
from elastic_mpi.engine.scheduler.failover.takeover import Recovery
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.placement.durations import Durations
from elastic_mpi.engine.scheduler.placement.queueing import Queueing
from elastic_mpi.engine.scheduler.placement.rank_candidates import RankCandidates
from elastic_mpi.engine.scheduler.placement.rebalancing import Rebalancing
from elastic_mpi.engine.scheduler.placement.reservations import Reservations
from elastic_mpi.engine.scheduler.placement.resource_quotas import ResourceQuotas
from elastic_mpi.engine.scheduler.placement.retractions import Retractions
from elastic_mpi.engine.scheduler.placement.wide_tasks import WideTasks
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.results.checksums import Checksums
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.results.fetches import Fetches
from elastic_mpi.engine.scheduler.results.irreplaceable import Irreplaceable
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.mirrors import Mirrors
from elastic_mpi.engine.scheduler.results.reads import Reads
from elastic_mpi.engine.scheduler.results.receiver import CopyReceiver
from elastic_mpi.engine.scheduler.results.scattering import Scattering
from elastic_mpi.engine.scheduler.results.space import SpaceReservations
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.resume.index import CopyIndex
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.engine.scheduler.resume.reuse import Reuse
from elastic_mpi.engine.scheduler.resume.script_ends import ScriptEnds
from elastic_mpi.engine.scheduler.resume.validator import CacheValidator
from elastic_mpi.engine.scheduler.shuffle.files import FileShuffles
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles
from elastic_mpi.engine.scheduler.state.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.state.annotations import TimeLimits
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds
from elastic_mpi.engine.scheduler.state.loop_budget import LoopBudget
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.engine.scheduler.worker_table import spare_walks_over_workers
from elastic_mpi.engine.scheduler.workers.arrivals import Arrivals
from elastic_mpi.engine.scheduler.workers.calls import WorkerCalls
from elastic_mpi.engine.scheduler.workers.code_versions import CodeVersions
from elastic_mpi.engine.scheduler.workers.departures import Departures
from elastic_mpi.engine.scheduler.workers.drains import Drains
from elastic_mpi.engine.scheduler.workers.monitor import MonitorPace
from elastic_mpi.engine.scheduler.workers.nanny_plugins import NannyPlugins
from elastic_mpi.engine.scheduler.workers.outdated import OutdatedWorkers
from elastic_mpi.engine.scheduler.workers.pauses import Pauses
from elastic_mpi.engine.scheduler.workers.peer_news import PeerNews
from elastic_mpi.engine.scheduler.workers.reachability import Reachability
from elastic_mpi.engine.scheduler.workers.restarts import Restarts
from elastic_mpi.store.handover import Handover
from elastic_mpi.store.journal.events import Journal
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results.copies import CopyStore


@dataclass(frozen=True)
class Surroundings:
    """What the coordinator gives its scheduler."""

    settings: Settings
    sections: Sections
    store: CopyStore
    journal: Journal
    log: PoolLog
    clock: Clock
    handover: Handover
    members: Members  # of the last coordinator
    predecessor: Predecessor | None


class Parts:
    def __init__(self, scheduler: Scheduler, shuffles: PoolShuffles, given: Surroundings) -> None:
        settings, sections, store = given.settings, given.sections, given.store
        journal, log, clock, requeue = given.journal, given.log, given.clock, shuffles.requeue
        self._scheduler = scheduler
        self.carried = carried = CarriedArguments()
        self.roster = roster = Roster()
        self.assignments = assignments = Assignments(clock)
        self.taken_items = taken = TakenItems(scheduler, assignments)
        self.links = links = Links(scheduler, clock)
        self.snapshots = snapshots = Snapshots(scheduler, links)
        self.monitor_pace = MonitorPace(scheduler)
        limits = TimeLimits(settings.task_timeout, roster, log)
        self.abandoned = abandoned = AbandonedAttempts(scheduler, roster, limits, clock)

        # Keeping results
        self.graph_ids = graph_ids = GraphIds()
        heritage = CopyIndex(
            store, graph_ids, is_awaited=any_may_live(given.members.clients.values())
        )
        self.resume = resume = Retention(store, graph_ids, heritage, log, enabled=settings.resume)
        self.ledger = ledger = Ledger[TaskState]()
        keeper = Keeper(
            scheduler, ledger, store, resume, carried.client_died, enabled=settings.keep
        )
        self.reads = Reads(scheduler, store, keeper, log)
        self.grants = grants = SpaceReservations(store)
        self.intake = intake = CopyReceiver(scheduler, ledger, store, keeper, grants, log)
        self.mirrors = mirrors = Mirrors(scheduler, ledger, roster, clock)
        fetches = Fetches(scheduler, ledger, roster, store, intake, clock)
        self.copier = copier = Copier(
            scheduler, ledger, roster, store, keeper, fetches, mirrors, log, clock
        )
        self.checkpoints = checkpoints = Checkpoints(store, resume, keeper, grants, log)
        self.checksums = checksums = Checksums(ledger, store, resume, keeper)
        self.results = results = ResultTracker(
            scheduler, ledger, roster, store, resume, keeper, intake, mirrors, copier, checksums,
            checkpoints,
        )  # fmt: skip
        self.irreplaceable = irreplaceable = Irreplaceable(scheduler, results)
        self.scattering = Scattering(
            scheduler, ledger, roster, store, resume, keeper, copier, results, irreplaceable,
            carried,
        )  # fmt: skip
        self.file_shuffles = FileShuffles(
            scheduler, shuffles, roster, store, keeper, results, irreplaceable, graph_ids, log,
            enabled=settings.shuffle == "files",
        )  # fmt: skip

        # Placing tasks
        durations = Durations(sections, roster, log, clock)
        self.wide = wide = WideTasks()
        self.turns = turns = LoopBudget(
            lambda: scheduler.stimulus_queue_slots_maybe_opened(stimulus_id="next-turn")
        )
        rations = ResourceQuotas(scheduler, assignments)
        self.placement = placement = WorkerChoice(
            scheduler, roster, durations, abandoned, wide, rations, turns, carried.destinations
        )
        self.queueing = queueing = Queueing(
            scheduler, roster, assignments, turns, carried.prefetcher
        )
        origins = resume.origins if settings.keep else None
        self.survivors = survivors = RecoveredWork(
            scheduler, graph_ids, placement, abandoned, clock
        )
        generation = given.predecessor.generation if given.predecessor else 0
        self.dispatch = Dispatch(
            roster, assignments, placement, wide, results, checkpoints, origins, graph_ids,
            survivors,
            snapshots, generation,
        )  # fmt: skip
        examinations = CacheValidator(scheduler, roster, resume.histories, log)
        self.reuse = Reuse(
            scheduler, resume, results, checkpoints, checksums, placement, examinations, clock
        )
        self.script_ends = ScriptEnds(scheduler, store, resume, keeper, checkpoints)
        self.code_versions = CodeVersions(scheduler, resume.origins, snapshots, log)
        self.recalls = recalls = Retractions(
            scheduler,
            sections,
            roster,
            assignments,
            abandoned,
            requeue,
            carried.destinations,
            journal,
            clock,
        )
        self.rebalancing = Rebalancing(
            scheduler, roster, assignments, abandoned, placement, recalls
        )

        # Ending tasks, and workers that are of no more use
        replacements = Replacements(scheduler, sections, roster, recalls, copier, log)
        self.endings = endings = AttemptKiller(
            sections, roster, assignments, abandoned, replacements, placement, clock
        )
        self.timeouts = Timeouts(
            scheduler, sections, roster, assignments, abandoned, limits, endings, clock
        )
        self.outdated = OutdatedWorkers(roster, assignments, snapshots, replacements)
        self.pauses = Pauses(scheduler, roster, assignments, replacements, clock)

        # What comes of tasks
        self.scratch_folders = ScratchFolders()
        self.consistency = consistency = Consistency(
            scheduler, results, intake, checksums, checkpoints, assignments, endings, shuffles, log
        )
        self.failures = failures = Failures(
            scheduler, sections, placement, wide, checkpoints, consistency.run_again, journal, log,
            clock, settings, lambda: keeper.stand_in,
        )  # fmt: skip
        self.teaming = teaming = RankCandidates(scheduler, sections, roster, wide, placement, clock)
        self.reservations = Reservations(
            scheduler, roster, wide, teaming, placement, assignments, abandoned, survivors, recalls,
            failures, endings, clock,
        )  # fmt: skip
        self.forecasts = forecasts = Forecasts(scheduler, assignments, clock)
        self.progress = progress = Progress(
            scheduler, roster, assignments, abandoned, forecasts, failures, results, journal, log
        )
        self.checkpointing = CheckpointCalls(
            roster, assignments, checkpoints, resume.origins, failures, consistency, taken
        )
        self.outcomes = Outcomes(
            scheduler, sections, roster, assignments, abandoned, wide, endings, queueing, failures,
            progress, results, checkpoints, shuffles, self.file_shuffles, consistency, taken, clock,
        )  # fmt: skip

        # What people see of them, and do to them
        waits = Waits(scheduler, roster, abandoned, placement, durations, wide, teaming)
        self.reach = Reachability(scheduler, roster)
        self.stall_watch = StallWatch(
            scheduler, sections, roster, assignments, progress, forecasts, durations, waits,
            (self.reach.stalls, self.pauses.stalls, endings.stalls, teaming.stalls), log, clock,
        )  # fmt: skip
        self.rows = rows = TaskRows(
            sections, roster, assignments, abandoned, failures, limits, waits, clock
        )
        self.search = TaskSearch(scheduler, sections, roster, rows)
        self.cancelling = Cancelling(
            scheduler,
            roster,
            assignments,
            abandoned,
            endings,
            replacements,
            failures,
            rows,
            log,
            clock,
        )

        # What a worker holds, and what waits on it
        self.callers = callers = Callers(scheduler)
        self.claims = Claims(scheduler, callers)
        self.coordination = Coordination(scheduler, self.claims, taken)
        self.children = Children(scheduler, roster, assignments, callers, survivors)
        self.worker_calls = WorkerCalls(scheduler)

        # Workers come and go
        self.departures = Departures(
            scheduler, sections, roster, assignments, failures, endings, callers,
            self.worker_calls, turns,
        )  # fmt: skip
        self.arrivals = Arrivals(sections, roster, self.departures)
        self.drains = Drains(scheduler, sections, roster, recalls, copier, shuffles, survivors)
        self.restarts = Restarts(scheduler, sections, roster, clock)
        self.peer_news = PeerNews(scheduler, roster)
        spare_walks_over_workers(scheduler)
        self.nanny_plugins = NannyPlugins(scheduler)

        # Clients that lose their connection, and a change of coordinator
        self.settling = settling = GraphAcks(scheduler, links, graph_ids, results)
        self.replays = replays = Replays(
            scheduler, links, graph_ids, heritage, settling, self.coordination, self.children,
            snapshots,
        )  # fmt: skip
        self.carrying = Reconciler(
            scheduler, graph_ids, heritage, survivors, replays, resume, self.reuse, results,
            checkpoints, self.file_shuffles, irreplaceable, assignments, endings, checksums,
        )  # fmt: skip
        self.testament = testament = HandoverNotes(
            scheduler, given.handover, given.members, given.predecessor, sections, roster, links,
            graph_ids, assignments, failures, journal, clock,
        )  # fmt: skip
        self.takeover = Recovery(
            scheduler, settings, given.predecessor, sections, roster, links, callers, testament,
            graph_ids, survivors, self.reservations, replays, self.carrying, resume, assignments,
            failures, endings, replacements, self.coordination, turns, journal, log, clock,
        )  # fmt: skip
        self.plugins = LastingPlugins(scheduler, given.handover, self.nanny_plugins, log)
        LostState(scheduler, given.handover, testament)

    def rebalance(self, now: float) -> None:
        self.recalls.tick(now)
        self.reservations.tick(now)
        self.rebalancing.tick(now)

    def tick(self, now: float) -> None:
        self.takeover.tick(now)
        self.links.tick(now)
        self.failures.tick(now)
        self.outcomes.tick(now)
        self.endings.tick(now)
        self.grants.tick()
        self.copier.tick(now)
        self.drains.tick()
        self.outdated.tick()
        self.resume.tick(now)
        self.peer_news.tick()
        self.testament.tick()

    def tick_slowly(self) -> None:
        self.rebalancing.recall_the_too_long()
        self.placement.unplaced.offer("tick")
        self.file_shuffles.tick()
        self.checksums.tick()
        self.irreplaceable.tick(self.file_shuffles.unfinished)
        for ws in self._scheduler.workers.values():
            if ws not in self.roster.supervised:
                self.assignments.read_heartbeat(ws)
                self.placement.worker_changed(ws)
        self.timeouts.tick()
        self.pauses.tick(work_waits=self.progress.ready() > 0)
        self.forecasts.tick()
        self.stall_watch.tick()
        self.progress.record()
        self.claims.tick()
        self.children.tick()
        self.links.give_up_the_dead()
        self.settling.tick(self.replays.returns)
        self.testament.tick_slowly()
        self.monitor_pace.tick()

    def backlog(self) -> Backlog:
        return Backlog(
            needs(self._scheduler, self.assignments),
            offers(self._scheduler, self.roster),
            work_waits=self.progress.ready() > 0,
            holds_unkept_results=self.results.depend_on_workers,
        )

    def present(self) -> Present:
        oldest = map(self.rows.row, self.rows.running())
        return Present(
            self.stall_watch.standing,
            self.forecasts.rate(),
            self.forecasts.time_left(),
            next(oldest, None),
            len(self.abandoned.by_id),
            bans=self.failures.bans(),
        )
