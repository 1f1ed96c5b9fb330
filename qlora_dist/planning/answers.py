"""How many prompts a rank answers at once, in the memory that lies idle between two updates."""

from dataclasses import dataclass

from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.fast.unpacked import find_recurrent_layers
from qlora_dist.model.traits import find_batching_obstacle, head_shapes
from qlora_dist.planning.choose import USABLE_SHARE
from qlora_dist.planning.step_plan import StepPlan

# Beyond these, more rows are hardly faster.
_MOST_ROWS_ON_A_CPU = 64
_MOST_ROWS_ON_A_CARD = 256
_LONGEST_PASS = 16384
# A recurrent layer's state for one row, for each unit of the model's width: twice that, of 128 float32 each.
_STATE_BYTES = 1024


@dataclass(frozen=True)
class AnswerLimit:
    rows: int
    pass_tokens: int
    """The most that one pass over the prompts reads."""
    cached_tokens: int
    state_tokens: int = 0
    """What a row's recurrent state takes, counted as cached tokens."""


def plan_answers(step: StepPlan, blueprint: Blueprint, longest: int) -> AnswerLimit:
    """For prompts that, with their answers, have up to `longest` tokens."""
    config = blueprint.bare.config
    text = config.get_text_config()
    widths = [2 * shape.key_heads * shape.size for shape in head_shapes(config)]
    if latent := getattr(text, "qk_nope_head_dim", None):
        widths.append(text.num_attention_heads * (latent + text.qk_rope_head_dim + text.v_head_dim))
    token_bytes = max(widths, default=1) * len(step.sizes.blocks) * step.sizes.compute_bytes
    state_bytes = len(find_recurrent_layers(blueprint.bare)) * text.hidden_size * _STATE_BYTES

    # The other half is for the pass itself, and for the logits.
    cost = step.memory_plan.estimate
    idle = (cost.parts["activations"] + max(0, USABLE_SHARE * step.memory - cost.total)) / 2
    rows = _MOST_ROWS_ON_A_CPU if step.setup.on_cpu else _MOST_ROWS_ON_A_CARD
    rows = min(rows, step.memory_plan.choices.head_chunk_tokens)
    return AnswerLimit(
        rows=1 if find_batching_obstacle(config, longest) else rows,
        # With no backward pass to come, a token takes far less memory than in training.
        pass_tokens=2 * max(min(step.memory_plan.choices.micro_batch_tokens, _LONGEST_PASS), 512),
        cached_tokens=int(idle / token_bytes),
        state_tokens=state_bytes // token_bytes,
    )
