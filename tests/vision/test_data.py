"""Images as people store them give one and the same example, or a refusal that names the cause."""

import base64
import functools
import http.server
import io
import json
import os
import shutil
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from qlora_dist.config.data import DataSettings
from qlora_dist.config.model import ModelSettings
from qlora_dist.config.objective import ObjectiveSettings
from qlora_dist.data import images as files
from qlora_dist.data.batch import count_prefix_tree_tokens
from qlora_dist.data.in_memory import save_in_memory_datasets
from qlora_dist.data.prepare import DataPipeline, prepare_data
from qlora_dist.errors import InputError
from qlora_dist.losses.base import ReferenceLogProbs
from qlora_dist.losses.dpo import DPOObjective
from qlora_dist.models.source import open_model
from qlora_dist.vision.processor import load_image_processor
from tests import tiny
from tests.data.runs import DATE, assistant, user
from tests.vision import reference
from tests.vision.models import SEEING, load_processor

PATCH = 4  # pixels, in the tiny Qwen models
TEXT = {"type": "text", "text": "What?"}
QA = {"question": "What?", "answer": "Noise."}


@pytest.fixture
def folder(image_index, tmp_path):
    for path in image_index.glob("*.png"):
        shutil.copy(path, tmp_path)
    return tmp_path


@pytest.fixture
def prepare(seeing, folder):
    def run(rows, name="qwen3_vl", objective="sft", base_model=None, **flags):
        source = open_model(ModelSettings(base_model=base_model or seeing(name)["base_model"]))
        dataset = tiny.write_jsonl(folder / "rows.jsonl", rows) if isinstance(rows, list) else str(rows)
        settings = DataSettings(dataset=dataset, cache_dir=str(folder / "cache"), **flags)
        return prepare_data(
            settings,
            source.tokenizer,
            context_length=None,
            vocab_size=source.vocab_size,
            start_date=DATE,
            show_progress=False,
            objective=objective,
            processor=load_image_processor(source, source.tokenizer, settings.max_image_pixels),
        )

    return run


def chat(*content, **columns):
    return {"messages": [user(list(content)), assistant("Noise.")], **columns}


def spellings(content):
    encoded = base64.b64encode(content).decode()
    url = f"data:image/png;base64,{encoded}"
    turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Noise."}]
    inline = {"inlineData": {"mimeType": "image/png", "data": encoded}}
    return {
        "TRL": chat({"type": "image"}, TEXT, images=["0.png"]),
        "indexed": chat({"type": "image", "index": 0, "text": None}, TEXT, images=["0.png"]),
        "Phi": {**QA, "question": "<|image_1|>What?", "images": ["0.png"]},
        "MMMU": {**QA, "question": "<image 1>What?", "image_1": "0.png", "image_2": None},
        "Qwen-VL": {**QA, "question": "<img>0.png</img>What?"},
        "no place": chat(TEXT, image="0.png"),
        "Qwen": chat({"type": "image", "image": "0.png"}, TEXT),
        "OpenAI": chat({"type": "image_url", "image_url": {"url": url}}, TEXT),
        "Anthropic": chat({"type": "image", "source": {"type": "base64", "data": encoded}}, TEXT),
        "Bedrock": chat({"image": {"format": "png", "source": {"bytes": encoded}}}, {"text": "What?"}),
        "Vertex": {
            "contents": [
                {"role": "user", "parts": [inline, {"text": "What?"}]},
                {"role": "model", "parts": [{"text": "Noise."}]},
            ]
        },
        "Ollama": {"messages": [{**user("What?"), "images": [encoded]}, assistant("Noise.")]},
        "LLaMA-Factory": {"conversations": turns, "images": ["0.png"]},
        "Alpaca": {"instruction": "<image>What?", "input": "", "output": "Noise.", "images": ["./0.png"]},
        "the Cauldron": {
            "images": ["0.png"],
            "texts": [{"user": "What?", "assistant": "Noise.", "source": "X"}],
        },
        "Responses": {
            "input": [
                user([{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}])
            ],
            "output": [assistant([{"type": "output_text", "text": "Noise."}])],
        },
        "a column": {**QA, "image": url},
        "a list in a cell": {**QA, "images": '["0.png"]'},
        "a folder's metadata": {**QA, "file_name": "0.png"},
    }


@pytest.mark.parametrize("spelling", spellings(b""))
def test_each_spelling_gives_the_same_example(prepare, folder, spelling, caplog):
    clean = prepare([{**QA, "image": "0.png"}])
    data = prepare([spellings((folder / "0.png").read_bytes())[spelling]])
    assert data.fingerprint == clean.fingerprint
    assert (data.train[0].input_ids < 0).sum() == 20
    assert "will not see" not in caplog.text and "lacks" not in caplog.text


def test_tables_and_objects_in_memory_give_it_too(prepare, folder, monkeypatch):
    from datasets import Dataset

    clean = prepare([{**QA, "image": "0.png"}])
    embedded = {"bytes": (folder / "0.png").read_bytes(), "path": "elsewhere.png"}
    pq.write_table(pa.Table.from_pylist([{**QA, "chart": embedded}]), folder / "rows.parquet")
    (folder / "rows.csv").write_text("Image;Question;Answer\r\n.\\0.png;What?;Noise.\r\n")
    monkeypatch.chdir(folder)
    by_path = save_in_memory_datasets([{**QA, "image": "0.png"}], "dataset", str(folder / "cache"))
    for dataset in (folder / "rows.parquet", folder / "rows.csv", by_path):
        assert prepare(dataset).fingerprint == clean.fingerprint
    image = Image.open(folder / "0.png")
    for rows in ([{**QA, "image": image}], Dataset.from_list([{**QA, "image": image}])):
        [(key, found)] = prepare(
            save_in_memory_datasets(rows, "dataset", str(folder / "cache"))
        ).image_store.items()
        assert np.array_equal(files.load_verified_image(found.path, key), image)


@pytest.mark.parametrize("name", [name for name in SEEING if not name.endswith("moe")])
def test_a_conversation_has_the_processors_tokens_and_only_its_answers_are_learned(
    prepare, seeing, folder, name
):
    image = [{"type": "image", "path": f"{number}.png"} for number in range(4)]
    messages = [
        user([image[0], {"type": "text", "text": " What? "}]),
        assistant([{"type": "text", "text": "A."}]),
        user([image[2]]),
        assistant([{"type": "text", "text": "B."}]),
        user([{"type": "text", "text": "This "}, image[3], {"type": "text", "text": " or\n"}, image[1]]),
        assistant([{"type": "text", "text": "C."}]),
    ]
    model = seeing(name)["base_model"]
    processor = load_processor(model, name)
    ids, labels = prepare([{"messages": messages}], name, exact_context=False).train[0]
    theirs = reference.prompt_inputs(processor, messages, folder, asking=False)["input_ids"][0].tolist()
    placeholder = open_model(ModelSettings(base_model=model)).config.image_token_id
    assert np.where(ids < 0, placeholder, ids).tolist() == theirs
    learned = processor.tokenizer.decode(labels[labels != -100]).replace(" ", "")
    assert learned == "".join(f"{answer}.{SEEING[name].end_of_turn}" for answer in "ABC")


@pytest.mark.parametrize(("name", "before"), [("idefics3", 2), ("qwen3_vl", 1)])
def test_even_when_prompts_are_learned_no_token_of_an_image_is(prepare, name, before):
    ids, labels = prepare([{**QA, "image": "0.png"}], name, completion_only=False).train[0]
    places = np.flatnonzero(ids < 0)
    assert (labels[places[0] - before : places[-1] + 2] == -100).all()
    assert (labels[places[-1] + 2 :] != -100).all()


@pytest.mark.parametrize("overlong", ["whole_answers", "truncate", "split"])
def test_no_cut_goes_through_an_image(prepare, overlong):
    turns = [user("<image>What?"), assistant("A."), user("<image>And?"), assistant("B.")]
    row = {"messages": turns, "images": ["0.png", "1.png"]}
    whole = prepare([row], "idefics3").train[0].input_ids
    first, second = (np.flatnonzero(whole == key) for key in dict.fromkeys(whole[whole < 0]))
    data = prepare([row], "idefics3", max_length=int(second[5]), overlong=overlong)
    [(ids, labels)] = data.train
    assert (ids < 0).sum() == len(first) and labels[-1] != -100
    assert data.summary["cut_after_an_answer" if overlong == "whole_answers" else "truncated"] == 1
    with pytest.raises(InputError, match="the length limit"):
        prepare([row], "idefics3", max_length=int(first[5]), overlong=overlong)


def test_questions_share_their_image_and_two_images_never_do(prepare):
    rows = [{**QA, "image": "0.png"}, {**QA, "question": "Why?", "image": "0.png"}, {**QA, "image": "1.png"}]
    first, same, other = (it.input_ids for it in prepare(rows).train)
    places = np.flatnonzero(first < 0)
    assert count_prefix_tree_tokens([first, same]) < len(first) + len(same) - places[-1]
    assert count_prefix_tree_tokens([first, other]) >= len(first) + len(other) - places[0]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What?", "chosen": "Noise.", "rejected": "No.", "images": ["0.png"]},
        {
            "prompt": [user([{"type": "image"}, TEXT])],
            "chosen": [assistant("Noise.")],
            "rejected": [assistant("No.")],
            "images": ["0.png"],
        },
        {
            "chosen": [user("<image>What?"), assistant("Noise.")],
            "rejected": [user("<image>What?"), assistant("No.")],
            "image": "0.png",
        },
        {
            "messages": [user("<image>What?"), assistant("Noise.")],
            "rejected_messages": [user("<image>What?"), assistant("No.")],
            "images": ["0.png"],
            "rejected_images": None,
        },
        {
            "prompt": "What?",
            "chosen": [user("What?"), assistant("Noise.")],
            "rejected": [user("What?"), assistant("No.")],
            "image": "0.png",
        },
    ],
)
def test_both_sides_of_a_pair_see_the_image(prepare, row):
    clean = prepare([{**QA, "image": "0.png"}, {**QA, "answer": "No.", "image": "0.png"}]).train
    for ours, theirs in zip(prepare([row], objective="dpo").train, clean, strict=True):
        assert np.array_equal(ours, theirs)


ASKED = {"messages": [user("<image>What?"), assistant("Noise.")], "images": ["0.png"]}


@pytest.mark.parametrize(
    ("row", "rejected"),
    [
        ({**ASKED, "rejected_response": "No.", "rejected_images": ["1.png"]}, "No."),
        ({**ASKED, "rejected_messages": ASKED["messages"], "rejected_images": ["1.png"]}, "Noise."),
        ({**ASKED, "rejected_images": ["1.png"]}, "Noise."),
        (
            {
                "prompt": "What?",
                "chosen": "Noise.",
                "rejected": "No.",
                "image_chosen": "0.png",
                "image_rejected": "1.png",
            },
            "No.",
        ),
    ],
)
def test_a_rejected_answer_sees_its_own_image(prepare, row, rejected):
    clean = prepare([{**QA, "image": "0.png"}, {**QA, "answer": rejected, "image": "1.png"}]).train
    for ours, theirs in zip(prepare([row], objective="dpo").train, clean, strict=True):
        assert np.array_equal(ours, theirs)


def test_an_older_run_goes_on_with_the_chosen_image_on_both_sides(prepare):
    row = {**ASKED, "rejected_response": "No.", "rejected_images": ["1.png"]}
    assert len(prepare([row], objective="dpo", rules=2).image_store) == 1


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "mistral3", "gemma3"])
def test_orpo_learns_the_prompts_words_and_no_token_around_an_image(prepare, seeing, name):
    row = {"prompt": "Is <image> it?", "chosen": "Noise.", "rejected": "No.", "image": "0.png"}
    tokenizer = open_model(ModelSettings(base_model=seeing(name)["base_model"])).tokenizer

    def learned(row, **flags):
        orpo = DPOObjective(
            ObjectiveSettings(objective="dpo", loss_type="orpo"),
            ReferenceLogProbs(),
            learns_prompts=True,
            **flags,
        )
        [pair] = orpo.groups(prepare([row], name, objective="dpo").train, [0, 1])
        labels = pair.examples[0].labels
        return "".join(tokenizer.decode(labels[labels != -100]).split())

    without = learned({**row, "prompt": "Is it?", "image": None})
    assert learned(row) == without != learned(row, learns_image_delimiters=True)


def test_images_may_lie_in_another_folder_which_the_refusal_names(prepare, folder):
    clean = prepare([{**QA, "image": "0.png"}])
    (folder / "photos").mkdir()
    shutil.copy(folder / "0.png", folder / "photos" / "moved.png")
    rows = [{**QA, "image": "moved.png"}]
    with pytest.raises(InputError, match=f"Give --image_folder {folder / 'photos'}\\."):
        prepare(rows)
    assert prepare(rows, image_folder=str(folder / "photos")).fingerprint == clean.fingerprint
    shutil.copy(folder / "1.png", folder / "photos" / "moved.png")
    assert prepare(rows, image_folder=str(folder / "photos")).fingerprint != clean.fingerprint


@pytest.fixture
def with_box(prepare, folder):
    """Prepares a question about a large image, which the tiny models scale down."""
    Image.new("RGB", (2000, 1000)).save(folder / "large.png")

    def run(answer, name, question="Where?", columns=(), **flags):
        row = {"question": question, "answer": answer, "image": "large.png", **dict(columns)}
        return prepare([row], name, max_image_pixels=2048, **flags)

    return run


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("spelling", ['[{"bbox_2d": [%d, %d, %d, %d]}]', "<box>(%d,%d),(%d,%d)</box>", None])
def test_a_box_that_cannot_fit_is_refused_with_both_readings(with_box, name, spelling):
    def answer(*box):
        return spelling % box if spelling else {"bbox_2d": list(box)}

    typed = answer(0, 500, 2000, 1000)
    with pytest.raises(InputError, match=r"(?s)--box_units pixels.*--box_units as_typed"):
        with_box(typed, name, bad_rows="drop")
    as_typed = with_box(typed, name, box_units="as_typed")
    assert as_typed.fingerprint == with_box(typed, name, rules=2).fingerprint
    [image] = as_typed.image_store.values()
    width, height = (1000, 1000) if name == "qwen3_vl" else (PATCH * image.grid[2], PATCH * image.grid[1])
    by_hand = with_box(answer(0, height // 2, width, height), name)
    assert with_box(typed, name, box_units="pixels").fingerprint == by_hand.fingerprint


def test_placeholders_are_filled_from_objects(with_box):
    by_hand = with_box("[100, 200, 500, 1000] and [10, 20]", "qwen3_vl", "Find the sheep")
    asked = ("<bbox> and <bbox>", "qwen3_vl", "Find the <ref-object>")
    for boxes in (
        {"bbox": [[200, 200.2, 1000, 1000], [20, 20]]},
        {"bbox": [[0.1, 0.2, 0.5, 1], [0.01, 0.02]], "bbox_type": "norm1"},
    ):
        assert with_box(*asked, {"objects": {"ref": ["sheep"], **boxes}}).fingerprint == by_hand.fingerprint
    for boxes, cause in (
        ([[1, 2]], r"<bbox> 2 time\(s\), and 'objects' has 1"),
        ([[1, 2], [1, 1500]], "outside"),
    ):
        with pytest.raises(InputError, match=cause):
            with_box(*asked, {"objects": {"ref": ["sheep"], "bbox": boxes}})


def test_an_image_alone_may_be_the_prompt(prepare):
    data = prepare([{"image": "0.png", "text": "Noise."}], prompt_column="image", completion_column="text")
    assert data.fingerprint == prepare([chat({"type": "image", "path": "0.png"})]).fingerprint


def test_a_changed_image_changes_the_fingerprint_and_a_touched_one_does_not(prepare, folder):
    rows = [{**QA, "image": "0.png"}, {**QA, "image": "late.png"}]
    first = prepare(rows, bad_rows="drop")
    os.utime(folder / "0.png", (1, 1))
    assert prepare(rows, bad_rows="drop").fingerprint == first.fingerprint
    shutil.copy(folder / "1.png", folder / "0.png")
    assert prepare(rows, bad_rows="drop").fingerprint != first.fingerprint
    [(key, image)] = first.image_store.items()
    with pytest.raises(InputError, match="has changed since"):
        files.load_verified_image(image.path, key)
    shutil.copy(folder / "2.png", folder / "late.png")
    assert len(prepare(rows, bad_rows="drop").train) == 2


def test_the_cache_holds_no_pixels_and_restores_its_copied_files(prepare, folder):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(500, 500, 3), dtype=np.uint8)).save(
        folder / "big.png"
    )
    prepare([{**QA, "image": "big.png"}])
    assert sum(it.stat().st_size for it in (folder / "cache").rglob("*") if it.is_file()) < 10_000
    rows = [spellings((folder / "0.png").read_bytes())["OpenAI"]]
    for _ in range(3):
        [image] = prepare(rows).image_store.values()
        image.path.unlink()


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def test_pixels_are_what_a_viewer_shows():
    upright = Image.new("RGB", (16, 32), "white")
    upright.paste((255, 0, 0), (0, 0, 16, 16))
    turned = Image.Exif()
    turned[0x0112] = 6
    clear = upright.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 16, 16, 32))
    for content in (
        saved(upright.rotate(90, expand=True), "JPEG", exif=turned, quality=100, subsampling=0),
        saved(upright.convert("CMYK"), "JPEG", quality=100),
        saved(upright.convert("P")),
        saved(clear),
        saved(clear.convert("P")),
    ):
        assert np.abs(np.array(files.decode_image(content, "-"), int) - np.array(upright)).max() <= 2
    deep = Image.fromarray(np.full((4, 4), 128 * 257, np.uint16))
    assert (np.array(files.decode_image(saved(deep), "-")) == 128).all()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({**QA, "image": "gone.png"}, "gone.png is missing"),
        ({**QA, "image": "half.png"}, "half.png is broken"),
        ({**QA, "image": "rows.jsonl"}, "is none of JPEG"),
        ({**QA, "image": "huge.png"}, "over the limit of 100,000,000 pixels"),
        ({**QA, "image": "moving.gif"}, "several frames"),
        ({**QA, "image": "thin.png"}, "processor can't take .* of 1 x 300"),
        ({**QA, "image": "http://127.0.0.1:9/a.png?token=secret"}, r"a.png is a web address"),
        ({**QA, "image": "0.png", "image_url": "1.png"}, "may be the same ones"),
        ({**QA, "question": "<image>What?", "images": []}, r"0 image\(s\) in its columns, and 1 place"),
        ({**QA, "question": "<image>What?", "images": ["0.png", "1.png"]}, r"2 image\(s\) .* and 1 place"),
        ({**QA, "question": "<image>\nWhat?"}, r"0 image\(s\) in its columns, and 1 place"),
        ({**QA, "question": "<image 2>What?", "image": "0.png"}, "has <image 2>, and 1 image"),
        ({**QA, "image": "C:\\Users\\me\\0.png"}, "on a drive of Windows"),
        ({**QA, "answer": "<image>", "image": "0.png"}, "An answer holds an image"),
        ({**QA, "videos": ["a.mp4"]}, "holds a video"),
        ({**QA, "audio": {"path": "a.wav"}}, "holds a sound"),
        (chat({"type": "video", "video": "a.mp4"}, TEXT), "a video, which can't"),
        (chat({"type": "input_audio", "input_audio": {"data": "AA"}}, TEXT), "a sound, which can't"),
        (chat({"type": "image"}, TEXT), r"0 image\(s\)"),
    ],
)
def test_a_bad_image_is_a_bad_row(prepare, folder, row, cause):
    (folder / "half.png").write_bytes((folder / "0.png").read_bytes()[:2000])
    Image.new("L", (1, 300)).save(folder / "thin.png")
    Image.new("L", (9, 9)).save(
        folder / "moving.gif", save_all=True, append_images=[Image.new("L", (9, 9), 255)]
    )
    if "huge.png" in row.values():
        Image.new("1", (10_001, 10_000)).save(folder / "huge.png")
    good = chat(TEXT) if "messages" in row else QA
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        prepare([good, row])
    assert len(prepare([good, row], bad_rows="drop").train) == 1


def test_an_address_is_fetched_only_on_request_and_only_once(prepare, folder):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        row = {**QA, "image": f"http://127.0.0.1:{server.server_port}/0.png"}
        with pytest.raises(InputError, match="--fetch_images"):
            prepare([row])
        assert not asked
        data = prepare([row, row], fetch_images=True)
        server.shutdown()
    assert asked == ["/0.png"]
    assert data.fingerprint == prepare(2 * [{**QA, "image": "0.png"}]).fingerprint


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "mistral3"])
def test_fewer_pixels_give_fewer_tokens(prepare, folder, name, seeing, tmp_path):
    Image.new("RGB", (300, 300), "red").save(folder / "large.png")
    model = shutil.copytree(seeing(name)["base_model"], tmp_path / "model")
    settings = json.loads((model / "preprocessor_config.json").read_text())
    settings["size"]["longest_edge"] *= 2
    (model / "preprocessor_config.json").write_text(json.dumps(settings))
    rows = [{**QA, "image": "large.png"}]
    whole, scaled = (prepare(rows, base_model=str(model), max_image_pixels=it) for it in (None, 1024))
    assert scaled.summary["pictures"]["most_tokens"] <= 16 < whole.summary["pictures"]["most_tokens"]


def test_the_processors_template_serves_where_the_tokenizer_has_none(prepare, seeing, tmp_path):
    model = shutil.copytree(seeing("mistral3")["base_model"], tmp_path / "model")
    template = model / "chat_template.jinja"
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    rows = [{**QA, "image": "0.png"}]
    assert prepare(rows, base_model=str(model)).fingerprint == prepare(rows, "mistral3").fingerprint


def test_what_cannot_show_an_image_is_refused(prepare, llama):
    rows = [{**QA, "image": "0.png"}]
    with pytest.raises(InputError, match="the model gets only text"):
        prepare(rows, base_model=llama)
    with pytest.raises(InputError, match="only a chat template"):
        prepare(rows, prompt_template="raw")
    with pytest.raises(InputError, match=r"0 time\(s\) for 1 image"):
        prepare(rows, chat_template=tiny.CHAT_TEMPLATE)


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({**QA, "question": "What does <image> do in SVG?"}, {}),
        ({**QA, "answer": "<image>a.png</image>"}, {}),
        ({**QA, "question": "<image> is a tag of what?"}, {"ignore_columns": "image"}),
    ],
)
def test_a_tag_in_a_text_is_no_mark(prepare, row, flags):
    assert min(prepare([row], **flags).train[0].input_ids) >= 0


@pytest.mark.parametrize(
    ("row", "hint"),
    [
        ({**QA, "filename": "0.png"}, "If ['filename'] name images that the model should see: put them"),
        ({**QA, "meta": {"image": "0.png"}}, "If ['meta'] name images"),
        ({"file_name": "0.png", "text": "Noise."}, "--prompt_column file_name --completion_column text"),
    ],
)
def test_images_under_another_name_are_refused(prepare, row, hint):
    with pytest.raises(InputError, match="would not see") as refusal:
        prepare([row])
    assert hint in refusal.value.fix and "should be given" not in refusal.value.fix


def test_questions_and_answers_are_not_learned_as_a_caption(prepare):
    row = {"images": ["0.png"], "texts": [{"user": "What?", "assistant": "Noise."}]}
    with pytest.raises(InputError, match="not a caption"):
        prepare([row], prompt_column="images", completion_column="texts")


def test_a_row_in_memory_with_a_pil_image_gives_the_example_of_a_file(prepare, seeing, folder):
    source = open_model(ModelSettings(base_model=seeing("qwen3_vl")["base_model"]))
    settings = DataSettings(dataset="unused", cache_dir=str(folder / "cache"))
    processor = load_image_processor(source, source.tokenizer, None)
    pipeline = DataPipeline(settings, source.tokenizer, None, source.vocab_size, DATE, processor=processor)
    rows = [QA | {"image": Image.new("RGB", (32, 24), "red")}]
    [example] = pipeline.encode_rows(rows)
    from_file = prepare(save_in_memory_datasets(rows, "dataset", settings.cache_dir)).train
    assert example.input_ids.tolist() == from_file[0].input_ids.tolist()
    assert example.labels.tolist() == from_file[0].labels.tolist()
    assert pipeline.images == dict(from_file.image_store)
