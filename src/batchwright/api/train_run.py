"""The stages of `train`, in order. Under an outside launcher every rank comes through here."""

import dataclasses
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

from batchwright.api.train_request import Request, read_request
from batchwright.api.wrap_up import WrapUp
from batchwright.errors import BatchwrightError
from batchwright.inference.origin import remember_run
from batchwright.model_info import ModelInfo, describe_model
from batchwright.preparation.prepare import Prepared, prepare_data
from batchwright.reports.console import print_notice
from batchwright.reports.plan import print_plan
from batchwright.reports.progress import TrainingProgress, counting_rows
from batchwright.run_folder import RunRecord, read_record
from batchwright.training import folder, resuming
from batchwright.training.adapters import adapter_rank, judge_adapter
from batchwright.training.engines import zero_config
from batchwright.training.job import Data, Job, Observer, Stopped, Unobserved
from batchwright.training.launch import launch
from batchwright.training.loop import fit
from batchwright.training.planning import Plan, plan_run
from batchwright.training.ranks import Ranks, join, launched_from_outside
from batchwright.training.resuming import Earlier
from batchwright.training.signals import StopRequest
from batchwright.training.versions import library_versions


def carry_out(model: Any, data: Any, tokenizer: Any, metric: Any, options: dict[str, Any]) -> tuple[Path, RunRecord]:
    ranks = join() if launched_from_outside() else Ranks()
    request = read_request(model, data, options, ranks)
    with ExitStack() as held:
        ranks.from_main(lambda: held.enter_context(folder.locked(request.folder)))
        earlier = ranks.from_main(lambda: resuming.earlier_run(request.folder, request.output))
        info, prepared = ranks.in_turn(lambda: _understand(request, tokenizer, earlier, shown=ranks.is_main))
        plan, record = ranks.from_main(lambda: _plan(request, info, prepared, earlier, ranks))
        if not ranks.all(prepared.fingerprint == record.fingerprint):
            raise BatchwrightError("The machines of this run read different data.", "Give each the same files.")
        job = Job(
            model=request.model,
            info=info,
            data=Data(prepared.train, prepared.eval, prepared.recipe),
            settings=plan.settings,
            record=record,
            folder=request.folder,
            checkpoint=earlier.checkpoint if earlier else None,
            deepspeed_config=request.deepspeed_config,
            trust_remote_code=request.data_options.trust_remote_code,
        )
        wrap_up = WrapUp(job, prepared, request.results, metric, trains=earlier is None or not earlier.finished)
        ranks.from_main(wrap_up.begin)
        if wrap_up.trains and (stopped := _run(job, ranks)):
            _leave(stopped, request, ranks)
        final = ranks.from_main(lambda: read_record(request.folder))
        assert final is not None
        # The other ranks go ahead, since scoring or an upload may outlast a collective's timeout.
        return request.folder, wrap_up.finish(final) if ranks.is_main else final


def _understand(
    request: Request, tokenizer: Any, earlier: Earlier | None, *, shown: bool
) -> tuple[ModelInfo, Prepared]:
    options = request.data_options
    info = describe_model(request.model, tokenizer, trust_remote_code=options.trust_remote_code)
    with counting_rows(shown=shown) as on_progress:
        prepared = prepare_data(info, request.data, options, on_progress=on_progress)
        # A chat template may print the date, and a resumed run must keep the day on which it began.
        day = earlier and earlier.record.recipe["settings"].get("chat_date")
        if day and prepared.recipe.settings.chat_date not in (None, day):
            recipe = prepared.recipe.with_settings(chat_date=day)
            prepared = prepare_data(info, request.data, options, recipe=recipe, on_progress=on_progress)
    return info, prepared


def _plan(
    request: Request, info: ModelInfo, prepared: Prepared, earlier: Earlier | None, ranks: Ranks
) -> tuple[Plan, RunRecord]:
    """Settle the settings, refuse a run that must not start, and say what will happen."""
    options = request.training, request.scale, request.output
    plan = plan_run(
        request.model,
        info,
        Data(prepared.train, prepared.eval, prepared.recipe),
        resuming.inherit(options, earlier.record.settings) if earlier else options,
        ranks,
        seed=request.data_options.seed,
        trust_remote_code=request.data_options.trust_remote_code,
    )
    record = _record(request, info, prepared, plan)
    if earlier:
        resuming.refuse_differences(earlier.record, record, request.folder)
    if earlier and earlier.finished:
        print_notice(f"The run in {request.folder} has finished; there is nothing to resume.")
        return plan, record
    notices = judge_adapter(request.model, prepared.recipe, plan.settings, request.folder)
    notices += zero_config.judge(request.deepspeed_config, plan.settings) if request.deepspeed_config else []
    notices += [f"{path} is damaged, and is not used." for path in (earlier.damaged if earlier else ())]
    print_plan(info.name, prepared.summary, plan, notices)
    if request.scale.memory_check:
        plan.budget.refuse_unless_it_fits(plan.settings)
    return plan, record


def _record(request: Request, info: ModelInfo, prepared: Prepared, plan: Plan) -> RunRecord:
    return RunRecord(
        model=str(Path(info.name).resolve()) if Path(info.name).is_dir() else info.name,
        data=str(request.data) if isinstance(request.data, str | Path) else None,
        command=request.command(),
        settings=dataclasses.asdict(plan.settings),
        data_options=request.stored_data_options(),
        recipe=prepared.recipe.to_json(),
        summary=prepared.summary.to_json(),
        fingerprint=prepared.fingerprint,
        model_fingerprint=resuming.model_fingerprint(request.model, info.name),
        versions=library_versions(),
    )


def _run(job: Job, ranks: Ranks) -> Stopped | None:
    if not ranks.is_main:
        return _fit_here(job, ranks, Unobserved())
    with TrainingProgress(job.settings.max_steps) as progress:
        if job.settings.engine and not ranks.group:
            return launch(job, progress)
        return _fit_here(job, ranks, progress)


def _fit_here(job: Job, ranks: Ranks, observer: Observer) -> Stopped | None:
    """A loaded model that this changes is prompted from now on as it was in this run."""
    is_loaded = not isinstance(job.model, str | Path)
    changes = is_loaded and (not job.settings.lora or adapter_rank(job.model) is not None)
    stopped = fit(job, ranks, observer, StopRequest())
    if changes:
        remember_run(job.model, job.record)
    return stopped


def _leave(stopped: Stopped, request: Request, ranks: Ranks) -> NoReturn:
    launcher = " under the same launcher" if ranks.group else ""
    message = (
        f"Stopped after step {stopped.step}, and saved. To go on, run{launcher}:\n  {request.command(resume=True)}"
    )
    ranks.from_main(lambda: print_notice(message))
    raise KeyboardInterrupt if stopped.signal == signal.SIGINT else SystemExit(128 + signal.SIGTERM)
