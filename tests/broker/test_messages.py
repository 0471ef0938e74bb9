"""Every kind of message survives its journey, a wrong one is refused, and policies hold."""

import operator
from functools import reduce
from itertools import product

import pytest
from msgspec import Raw, inspect, structs

from add_package.broker.messages import Job, JobRecord, Policy, Result, WorkerMessage
from add_package.errors import Malformed
from add_package.execution.exchange.messages import BandJob
from add_package.execution.messages import CollectJob, PreloadJob, TileJob
from add_package.prediction.messages import PredictJob
from add_package.tasks.messages import TaskJob
from add_package.training.messages import RoundJob
from add_package.wire.packing import Message, pack, unpack
from add_package.worker.probe import ParityJob, ProbeJob

JOBS = [
    TileJob,
    BandJob,
    PreloadJob,
    CollectJob,
    TaskJob,
    RoundJob,
    PredictJob,
    ProbeJob,
    ParityJob,
]
ANY_JOB = reduce(operator.or_, JOBS)
SCALARS = {
    inspect.AnyType: "anything",
    inspect.NoneType: None,
    inspect.BoolType: True,
    inspect.IntType: 7,
    inspect.FloatType: 2.5,
    inspect.StrType: "text",
    inspect.BytesType: b"\x00\xff",
    inspect.RawType: Raw(pack([1])),
}


def subclasses(kind):
    direct = [sub for sub in kind.__subclasses__() if sub.__module__.startswith("add_package.")]
    return {found for sub in direct for found in (sub, *subclasses(sub))}


MESSAGES = sorted(subclasses(Message) - {Job}, key=lambda kind: kind.__name__)
each_message = pytest.mark.parametrize("kind", MESSAGES, ids=lambda kind: kind.__name__)


def samples(info):
    """Returns values of a declared type: one for each alternative of each union in it."""
    match info:
        case inspect.UnionType():
            return [value for member in info.types for value in samples(member)]
        case inspect.LiteralType():
            return list(info.values)
        case inspect.EnumType():
            return list(info.cls)
        case inspect.ListType():
            return [samples(info.item_type)]
        case inspect.VarTupleType():
            return [tuple(samples(info.item_type))]
        case inspect.TupleType():
            return list(product(*map(samples, info.item_types)))
        case inspect.DictType():
            return [dict(product(samples(info.key_type), samples(info.value_type)))]
        case inspect.StructType() | inspect.NamedTupleType():
            return [
                info.cls(*values) for values in product(*(samples(f.type) for f in info.fields))
            ]
    return [SCALARS[type(info)]]


def sample(kind, **fields):
    return structs.replace(samples(inspect.type_info(kind))[0], **fields)


def assert_refused(fields, kind):
    with pytest.raises(Malformed):
        unpack(pack(fields), kind)


def test_these_tests_know_every_kind_of_job_and_result():
    assert subclasses(Job) == set(JOBS)
    answers = (getattr(job.result_type, "__args__", [job.result_type]) for job in JOBS)
    assert {kind for kinds in answers for kind in kinds} == {Result, *subclasses(Result)}
    assert {JobRecord, WorkerMessage} <= set(MESSAGES)
    # A message travels under its class's name, and a job is shown under its `kind`.
    assert len({kind.__name__ for kind in MESSAGES}) == len(MESSAGES)
    assert len({job.kind for job in JOBS}) == len(JOBS)


@each_message
def test_a_message_survives_a_round_trip(kind):
    for message in samples(inspect.type_info(kind)):
        arrived = unpack(pack(message), ANY_JOB if kind in JOBS else kind)
        assert (type(arrived), arrived) == (kind, message)


@each_message
def test_a_message_that_lacks_a_field_is_refused(kind):
    whole = unpack(pack(sample(kind)))
    required = 1 + sum(field.required for field in structs.fields(kind))  # The first is its kind.
    assert type(unpack(pack(whole[:required]), kind)) is kind
    for length in range(required):
        assert_refused(whole[:length], kind)


@each_message
def test_a_message_with_an_extra_field_is_refused(kind):
    assert_refused([*unpack(pack(sample(kind))), 0], kind)


@each_message
def test_a_message_with_an_ill_typed_field_is_refused(kind):
    whole = unpack(pack(sample(kind)))
    for index, field in enumerate(structs.fields(kind), start=1):
        if field.type is not Raw:  # That is checked when it is decoded in turn.
            assert_refused([*whole[:index], {0.5: "fits no field"}, *whole[index + 1 :]], kind)


@each_message
def test_a_message_of_an_unknown_kind_is_refused(kind):
    _, *fields = unpack(pack(sample(kind)))
    assert_refused(["Unknown", *fields], ANY_JOB if kind in JOBS else kind)


def test_a_reference_within_a_job_is_checked_too():
    name, (digest, size), computes, _ = unpack(pack(sample(ProbeJob)))
    for ref in ([digest], [digest, str(size)], [size, digest], [digest, size, size]):
        assert_refused([name, ref, computes], ANY_JOB)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.kind)
def test_only_a_jobs_own_results_answer_it(job):
    own = getattr(job.result_type, "__args__", [job.result_type])
    for kind in {Result, *subclasses(Result)}:
        if kind in own:
            assert unpack(pack(sample(kind)), job.result_type) == sample(kind)
        else:
            assert_refused(sample(kind), job.result_type)
            assert_refused(sample(kind), ANY_JOB)


@pytest.mark.parametrize(
    ("job", "policy"),
    [
        (sample(TileJob), Policy(may_be_stolen=True, may_be_raced=True, replays=4)),
        (sample(PreloadJob), Policy(may_be_stolen=True, may_be_raced=False, replays=4)),
        (sample(CollectJob), Policy(may_be_stolen=True, may_be_raced=False, replays=4)),
        (sample(ProbeJob), Policy(may_be_stolen=True, may_be_raced=False, replays=4)),
        (
            sample(TaskJob, retries=2, time_limit=1.5, must_stay=False),
            Policy(may_be_stolen=True, may_be_raced=False, replays=2, time_limit=1.5),
        ),
        (
            sample(RoundJob, has_trained=True),
            Policy(may_be_stolen=False, may_be_raced=False, replays=0),
        ),
        (
            sample(RoundJob, has_trained=False),
            Policy(may_be_stolen=True, may_be_raced=False, replays=0),
        ),
        (sample(PredictJob), Policy(may_be_stolen=False, may_be_raced=False, replays=0)),
    ],
    ids=["tile", "preload", "collect", "probe", "task", "later round", "first round", "predict"],
)
def test_each_kind_has_the_policy_that_the_guarantees_state(job, policy):
    assert job.policy == policy
