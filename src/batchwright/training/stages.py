"""The stages of `train`, in order: options, source, dataset, run, fit, results.

Under an outside launcher every rank comes through here.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from batchwright.dataset.dataset import Dataset, prepare_dataset
from batchwright.errors import BatchwrightError, SettingsError
from batchwright.heads import needs_reference
from batchwright.inference.rewards import Rewards
from batchwright.inference.user_metric import UserMetric
from batchwright.model.files.lineage import base_commit, base_fingerprint, model_fingerprint
from batchwright.model.files.new_tokens import add_rows, add_to_tokenizer, rows_restored
from batchwright.model.files.source import ModelSource
from batchwright.reports.progress import ProgressDisplay, TrainingProgress
from batchwright.reports.terminal import print_notice, when_notices_are_lost
from batchwright.run import hub
from batchwright.run.folder import PreviousRun, RunFolder
from batchwright.run.record import CORPUS, RunRecord
from batchwright.run_files import SAMPLES
from batchwright.training import resuming
from batchwright.training.adapters import has_no_stored_twin, judge_adapter
from batchwright.training.callbacks import Callbacks, WithCallbacks
from batchwright.training.engines import zero_config
from batchwright.training.launch import launch
from batchwright.training.loop import fit
from batchwright.training.negatives import with_hard_negatives
from batchwright.training.options import Request, absolute_name, read_request
from batchwright.training.planning import needs_max_steps, plan_run
from batchwright.training.ranks import Ranks, join, launched_from_outside
from batchwright.training.reports.terminal import print_plan
from batchwright.training.reports.verdicts import setbacks, what_chose
from batchwright.training.results import HeldOutScoring, score_and_report
from batchwright.training.run import Observer, Run, Settings, Stopped, Teacher, Unobserved
from batchwright.training.signals import StopRequest, exit_for
from batchwright.training.teacher import teacher_for
from batchwright.training.trackers import Trackers, WithTrackers
from batchwright.versions import library_versions
from batchwright.writing import is_among

if TYPE_CHECKING:
    from batchwright.model_types import ModelOrName, TokenizerOrName


Role = Literal["run", "first trial", "later trial", "winner"]


def run_training(
    model: ModelOrName,
    data: object,
    tokenizer: TokenizerOrName,
    metric: object,
    functions: object,
    options: dict[str, Any],
    *,
    role: Role = "run",
) -> tuple[Path, RunRecord]:
    """Of a search's trials, only the winner is scored and reported, once it lies in the search's own folder."""
    ranks = join() if launched_from_outside() else Ranks()
    request = read_request(model, data, options | {"metric": metric}, ranks)
    if request.data_options.stream and not (request.training.max_steps or request.output.resume):
        raise needs_max_steps()
    own_metric = UserMetric.of(metric if callable(metric) else request.results.metric)
    folder = RunFolder(request.folder)
    output = request.output
    stop = StopRequest()
    callbacks = Callbacks(functions, stop)
    with ExitStack() as held:
        held.enter_context(when_notices_are_lost(stop.output_was_lost))
        if role != "winner":  # the search holds that lock
            ranks.from_main(lambda: held.enter_context(folder.locked()))
        previous = ranks.from_main(
            lambda: folder.claim(overwrite=output.overwrite, resume=output.resume, inputs=request.input_files())
        )
        rewards = held.enter_context(Rewards(request.data_options)) if request.data_options.reward else None
        source, dataset = ranks.in_turn(lambda: _understand(request, tokenizer, previous, shown=ranks.is_main))
        reference = ranks.in_turn(lambda: source.reference_for(request.data_options))
        teacher = ranks.in_turn(lambda: teacher_for(source, dataset, request.data_options))
        _refuse_what_rewards_rule_out(request, dataset)
        settings, record = ranks.from_main(
            lambda: _plan(request, source, reference, teacher, dataset, previous, ranks, role)
        )
        if source.loaded is not None and source.added_tokens:
            held.enter_context(_new_tokens_kept_in_step(source, tokenizer, request, settings, ranks))
        if not ranks.all(dataset.fingerprint == record.fingerprint):
            raise BatchwrightError("The machines of this run read different data.", "Give each the same files.")
        run = Run(
            source=source,
            dataset=dataset,
            settings=settings,
            record=record,
            folder=folder,
            previous=previous,
            deepspeed_config=request.deepspeed_config,
            reference=reference,
            teacher=teacher,
            is_exposed=bool(callbacks) and source.loaded is not None,
            rewards=rewards
            and rewards.of_columns(
                name for each in dataset.sources if each.tables for name in each.tables.main.columns
            ),
        )
        repository = ranks.from_main(lambda: _open_repository(run, request))
        run = with_hard_negatives(run, ranks)
        scoring = HeldOutScoring(run, request.results.metric_rows, own_metric)
        ranks.from_main(scoring.before_training)
        record = replace(run.record, summary=run.record.summary | ranks.from_main(scoring.for_resuming))
        run = replace(run, record=record, sample=ranks.from_main(scoring.to_choose_by))
        trackers = held.enter_context(Trackers(run))
        if previous is None or not previous.finished or scoring.is_owed(previous.record):
            run = replace(run, record=replace(record, tracker_runs=ranks.from_main(trackers.start)))
        if not run.was_finished and (stopped := _train(run, ranks, stop, callbacks, trackers)):
            _leave(stopped, request, ranks, callbacks, says_how=role == "run")
        final = ranks.from_main(folder.record)
        assert final is not None
        # The other ranks go ahead, since scoring or an upload may outlast a collective's timeout.
        if ranks.is_main and role in ("run", "winner"):
            final = score_and_report(run, final, scoring, repository)
            for sentence in (*what_chose(final), *setbacks(final, folder.steps())):
                print_notice(sentence)
        trackers.add_scores(final.metrics)
        callbacks.raise_what_one_raised()
        return folder.path, final


def _understand(
    request: Request, tokenizer: TokenizerOrName, previous: PreviousRun | None, *, shown: bool
) -> tuple[ModelSource, Dataset]:
    options = request.data_options
    begun = previous.record if previous else None
    source = ModelSource.as_asked(
        request.model,
        tokenizer,
        options,
        follow_tokenizer_file=begun is None or begun.follows_tokenizer_file,
    )
    with ProgressDisplay(shown=shown) as display:
        return source, prepare_dataset(source, request.data, options, resumed=begun, on_rows=display.rows("Encoding"))


def _refuse_what_rewards_rule_out(request: Request, dataset: Dataset) -> None:
    if not dataset.task.asks_the_model:
        return
    if not request.data_options.reward:
        raise BatchwrightError(f"The task {dataset.task.name} needs a reward.", "Add --reward FILE.py:NAME.")
    samples = request.folder / SAMPLES
    if samples.exists() and is_among(samples, request.input_files()):
        cause = f"{samples} is an input, and the run would write its samples there."
        raise BatchwrightError(cause, "Choose another --output-dir.")


def _plan(
    request: Request,
    source: ModelSource,
    reference: ModelSource | None,
    teacher: Teacher | None,
    dataset: Dataset,
    previous: PreviousRun | None,
    ranks: Ranks,
    role: Role,
) -> tuple[Settings, RunRecord]:
    """Settle the settings, refuse a run that must not start, and say what will happen."""
    folder = RunFolder(request.folder)
    request = resuming.inherit(request, previous.record.settings) if previous else request
    settings, budget = plan_run(request, source, dataset, ranks)
    begun = previous.record if previous else None
    of_reference = begun.reference_fingerprint if begun else None
    is_own_reference = reference is None and needs_reference(dataset.head)
    record = RunRecord(
        model=absolute_name(source.name),
        data=request.data_name,
        command=request.command(),
        settings=settings.to_json(),
        data_options=request.stored_data_options(),
        recipe=dataset.recipe,
        summary=dataset.summary.to_json() | ({CORPUS: dataset.corpus.to_json()} if dataset.corpus else {}),
        fingerprint=dataset.fingerprint,
        model_fingerprint=model_fingerprint(source, begun.model_fingerprint if begun else None),
        model_revision=source.revision,
        model_commit=source.commit(),
        reference_fingerprint=model_fingerprint(reference, of_reference) if reference else None,
        teacher_fingerprint=teacher and model_fingerprint(teacher.source) + (teacher.source.commit() or ""),
        began_changed=begun.began_changed if begun else is_own_reference and has_no_stored_twin(source),
        versions=library_versions(),
        base_fingerprint=base_fingerprint(source) if settings.lora else None,
        base_commit=base_commit(source) if settings.lora else None,
        rope_scaling=source.rope_scaling,
        follows_tokenizer_file=source.follows_tokenizer_file,
    )
    folder.refuse_own_checkpoints(source.homes)
    if previous and previous.finished and source.loaded is None and source.lies_in(folder.path):
        record = replace(record, model_fingerprint=previous.record.model_fingerprint)  # the run has replaced it
    if previous:
        resuming.refuse_differences(previous, record, folder)
    if previous and previous.finished:
        return settings, record
    notices = [*request.notices, *judge_adapter(source, dataset.recipe, settings, folder)]
    notices += zero_config.judge(request.deepspeed_config, settings) if request.deepspeed_config else []
    notices += [f"{path} is damaged, and is not used." for path in (previous.damaged if previous else ())]
    notices += resuming.lost_steps(folder, previous)
    if role != "later trial":
        print_plan(source, dataset.summary, settings, budget, notices)
    if request.scale.memory_check:
        budget.refuse_unless_it_fits(settings)
    return settings, record


def _new_tokens_kept_in_step(
    source: ModelSource, tokenizer: TokenizerOrName, request: Request, settings: Settings, ranks: Ranks
) -> AbstractContextManager[None]:
    """The caller's model and tokenizer both get the new tokens, or neither does."""
    if settings.lora or (settings.engine and not ranks.group):
        return rows_restored(source.loaded, source.added_tokens)
    add_rows(source.loaded, source.added_tokens)
    if not isinstance(tokenizer, str | Path):
        add_to_tokenizer(getattr(tokenizer, "tokenizer", tokenizer), request.data_options.add_tokens)
    return nullcontext()


def _open_repository(run: Run, request: Request) -> str | None:
    repository = hub.open_repository(request.results, print_notice)
    if repository and run.settings.lora and Path(run.source.name).is_dir():
        print_notice("The adapter names a local folder as its base. To share a whole model, use `export`.")
    return repository


def _train(run: Run, ranks: Ranks, stop: StopRequest, callbacks: Callbacks, trackers: Trackers) -> Stopped | None:
    if not ranks.is_main:
        return _fit_here(run, ranks, Unobserved(), stop)
    with _naming_what_is_kept(run), ProgressDisplay() as display:
        progress = TrainingProgress(display, run.settings.max_steps, run.settings.select_by)
        observer = WithTrackers(WithCallbacks(progress, callbacks), trackers)
        return (
            launch(run, observer, stop, answers=bool(callbacks))
            if run.settings.engine and not ranks.group
            else _fit_here(run, ranks, observer, stop)
        )


@contextmanager
def _naming_what_is_kept(run: Run) -> Iterator[None]:
    """A run that cannot go on as it was begun still leaves its checkpoints."""
    of_another_run = None if run.previous else run.folder.checkpoints.newest_model()
    try:
        yield
    except BatchwrightError as error:
        if (newest := run.folder.checkpoints.newest_model()) in (None, of_another_run):
            raise
        kept = f"The checkpoint {newest} serves as a model: export it, or train on from it with other options or rows."
        kind = SettingsError if isinstance(error, SettingsError) else BatchwrightError
        raise kind(error.cause, f"{error.cure}\n{kept}") from error


def _fit_here(run: Run, ranks: Ranks, observer: Observer, stop: StopRequest) -> Stopped | None:
    """A loaded model that this changes is prompted from now on as it was in this run."""
    changes_it = run.source.loaded is not None and (not run.settings.lora or run.source.adapter is not None)
    stopped = fit(run, ranks, observer, stop)
    if changes_it:
        run.source.remember(run.record)
    return stopped


def _leave(stopped: Stopped, request: Request, ranks: Ranks, callbacks: Callbacks, *, says_how: bool) -> NoReturn:
    launcher = " under the same launcher" if ranks.group else ""
    how = f" To go on, run{launcher}:\n  {request.command(resume=True)}" if says_how else ""
    message = f"Stopped after step {stopped.step}, and saved.{how}"
    ranks.from_main(lambda: print_notice(message))
    callbacks.raise_what_one_raised()
    raise exit_for(stopped.signal)
