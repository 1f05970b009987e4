"""Builds the order and the crew that carry out a plan."""

from __future__ import annotations

from ..state.generators import derive_seed
from ..state.records import Place, Plan
from .commons import Commons
from .crew import Crew
from .hosts import InlinePool, Pool, ThreadPool, start_processes
from .messages import Opening
from .order import ComputedOrder, Order, PulledOrder, layout_of
from .settings import Recipe, Settings
from .signature import rank_of


def count_hosts(settings: Settings, plan: Plan) -> int:
    # A lane saved without workers shares the program's generators, which it can only do inline.
    return min(settings.num_workers, plan.workers)


def opening_for(settings: Settings, plan: Plan) -> Opening:
    seed = None if settings.seed is None else derive_seed(settings.seed, plan.epoch)
    return Opening(plan.epoch, seed, plan.pipe_seed, plan.epochs.get("dataset") if plan.announce_epoch else None)


def recipe_for(settings: Settings, plan: Plan) -> Recipe:
    rank, world_size = rank_of(settings)
    return Recipe(
        settings.dataset,
        is_stream=settings.is_stream,
        batched=settings.batch_sampler is not None,
        batch_size=settings.batch_size or 1,
        drop_last=settings.drop_last,
        collate_fn=settings.collate_fn,
        worker_init_fn=settings.worker_init_fn,
        workers=plan.workers,
        base_seed=plan.base_seed if settings.seed is None else derive_seed(plan.base_seed, rank),
        seeded=settings.seed is not None,
        rank=rank,
        world_size=world_size,
        interval=settings.snapshot_every_n_steps or None,
        resume=settings.resume,
        skip_errors=settings.on_error == "skip",
        carries=plan.persistent or not plan.workers,
    )


def make_order(settings: Settings, commons: Commons, plan: Plan, place: Place | None) -> Order | None:
    if settings.is_stream:
        return None
    layout, opening, place = layout_of(settings), opening_for(settings, plan), place or Place()
    if layout.table is not None:
        warn = commons.warn if settings.resume == "best_effort" else None
        return ComputedOrder(layout, place, commons.seeding, opening.seed, warn)
    recipe = recipe_for(settings, plan)
    return PulledOrder(layout, place, commons.sampler, commons.program, recipe, opening, commons.warn)


def make_crew(settings: Settings, commons: Commons, plan: Plan) -> Crew:
    recipe, hosts = recipe_for(settings, plan), count_hosts(settings, plan)
    pool: Pool
    if not hosts:
        pool = InlinePool(recipe, commons.dataset, commons.program)
    elif settings.worker_method == "thread":
        pool = ThreadPool(recipe, hosts, commons.warn)
    else:
        pool = start_processes(recipe, hosts, settings.multiprocessing_context)
    crew = Crew(pool, max(1, plan.workers), settings.max_worker_restarts, commons.warn)
    crew.on_restart = commons.meter.count_restart
    return crew
