"""Each name of a library that we rely on and that its makers don't promise. An upgrade should fail here first."""

import ast
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "qlora_dist"

# With the leading parameters of those that we call or override.
NAMES = {
    "torch:_C._accelerator_setAllocatorSettings": None,
    "torch:_foreach_copy_": None,
    "torch:_foreach_mul": None,
    "torch:_foreach_mul_": None,
    "torch:_int_mm": None,
    "torch:ops.onednn.qlinear_pointwise.default": None,
    "torch:ops.onednn.qlinear_prepack": None,
    "torch:ops.aten._softmax_backward_data": None,
    "torch:ops.aten.gelu_backward": None,
    "torch:ops.aten.silu_backward": None,
    "torch:ops.mkldnn._is_mkldnn_bf16_supported": None,
    "torch:ops.mkldnn._reorder_linear_weight": None,
    "torch:ops.mkldnn._linear_pointwise.default": None,
    "torch:ops.mkldnn._linear_pointwise.binary": None,
    "torch._dynamo:config.recompile_limit": None,
    "torch.cpu:_is_avx512_bf16_supported": [],
    "torch.distributed.distributed_c10d:_world.pg_map": None,
    "torch.distributed.elastic.rendezvous.c10d_rendezvous_backend:DEFAULT_PORT": None,
    "torch.distributed.elastic.rendezvous.utils:parse_rendezvous_endpoint": ["endpoint", "default_port"],
    "torch.distributed.run:parse_args": ["args"],
    "torch.distributed.run:run": ["args"],
    "torch.distributed.fsdp:FSDPModule._set_unshard_async_op": ["self", "async_op"],
    "torch.distributed.fsdp._flat_param:FlatParamHandle.needs_unshard": ["self"],
    "torch.distributed.fsdp._flat_param:FlatParamHandle.reshard": ["self", "free_unsharded_flat_param"],
    "torch.distributed.fsdp._flat_param:FlatParamHandle.uses_sharded_strategy": None,
    "torch.fx.experimental._config:use_duck_shape": None,
    "transformers:PreTrainedConfig._attn_implementation": None,
    "transformers:PreTrainedConfig._experts_implementation": None,
    "transformers:PreTrainedModel._get_dtype_plan": ["self", "dtype"],
    "transformers.conversion_mapping:get_model_conversion_mapping": ["model"],
    "transformers.core_model_loading:Concatenate": None,
    "transformers.core_model_loading:MergeModulelist": None,
    "transformers.core_model_loading:WeightConverter.add_tensor": None,
    "transformers.core_model_loading:WeightConverter.convert": None,
    "transformers.core_model_loading:WeightRenaming": None,
    "transformers.core_model_loading:dot_natural_key": None,
    "transformers.core_model_loading:rename_source_key": [
        "source_key",
        "weight_renamings",
        "weight_converters",
    ],
    "transformers.core_model_loading:revert_weight_conversion": ["model", "state_dict"],
    "transformers.models.gpt_oss.modeling_gpt_oss:GptOssExperts._apply_gate": ["self", "gate_up"],
    "transformers.models.mixtral.modeling_mixtral:MixtralExperts._apply_gate": ["self", "gate_up_out"],
    "transformers.utils.chat_template_utils:_compile_jinja_template": ["chat_template"],
    "transformers.utils.chat_template_utils:render_jinja_template": ["conversations", "tools"],
    "peft.tuners.lora.layer:ParamWrapper.get_delta_factors": ["self", "adapter_name"],
    "peft.utils.other:AuxiliaryTrainingWrapper.enable_adapters": ["self", "enabled"],
    "peft.utils.other:TrainableTokensWrapper": None,
    "peft.tuners.tuners_utils:BaseTunerLayer._active_adapter": None,
    "peft.tuners.tuners_utils:BaseTunerLayer._disable_adapters": None,
    "deepspeed.utils.groups:_WORLD_GROUP": None,
    "deepspeed.ops:__compatible_ops__": None,
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer._lazy_init_hp_params_optimizer_state": [
        "self"
    ],
    "deepspeed.runtime.zero.partition_parameters:Init._convert_to_deepspeed_param": ["self", "param"],
    "openpyxl.worksheet._reader:WorkSheetParser.parse_cell": ["self", "element"],
    "torchao.prototype.quantized_training:BitNetTrainingLinearWeight": None,
    "torchao.prototype.quantized_training:Int8MixedPrecisionTrainingConfig": None,
    "torchao.prototype.quantized_training:Int8QuantizedTrainingLinearWeight.from_float": None,
    "torchao.prototype.quantized_training.bitnet:get_bitnet_scale": None,
    "torchao.prototype.quantized_training.bitnet:quantize_bitnet_weight": None,
}
# Attributes that only an instance has, by the class or module that sets them.
ATTRIBUTES = {
    "openpyxl:Workbook": ["_date_formats", "_timedelta_formats"],
    "torch.distributed.fsdp:FullyShardedDataParallel": ["_handle", "_is_root"],
    "peft.utils.other:AuxiliaryTrainingWrapper": ["_disable_adapters"],
    "torch.nn:Module": ["_non_persistent_buffers_set"],
    "bitsandbytes.nn:Linear4bit": ["support_avx512bf16_for_cpu"],
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer": [
        "_hp_optimizer_states_linked",
        "loss_scaler",
        "overflow",
        "single_partition_of_fp32_groups",
    ],
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3": [
        "fp32_partitioned_groups_flat",
        "overflow",
    ],
    "deepspeed.runtime.zero.partition_parameters:Init": ["ds_id", "ds_shape", "ds_tensor"],
}
# Later than the oldest transformers that we allow. tests/models/test_experts.py runs it where it is there.
IN_NEWER_RELEASES = {"_apply_post_expert_norm"}
DOCUMENTED_IN_PYTHON = {"_current_frames", "_exit", "_fields", "_replace"}


@pytest.mark.parametrize(("name", "parameters"), NAMES.items(), ids=list(NAMES))
def test_the_name_is_still_there(name, parameters):
    found = pkgutil.resolve_name(name)
    if parameters is not None:
        assert list(inspect.signature(found).parameters)[: len(parameters) or None] == parameters


@pytest.mark.parametrize(("owner", "attributes"), ATTRIBUTES.items(), ids=list(ATTRIBUTES))
def test_the_attributes_are_still_set(owner, attributes):
    source = inspect.getsource(pkgutil.resolve_name(owner))
    assert [name for name in attributes if f".{name}" not in source] == []


def test_the_lists_miss_no_underscored_name_in_the_source():
    listed = {part for name in NAMES for part in name.replace(":", ".").split(".")}
    listed |= (
        {name for names in ATTRIBUTES.values() for name in names} | IN_NEWER_RELEASES | DOCUMENTED_IN_PYTHON
    )
    used = {
        node.attr
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()")
    }
    private = {name for name in used if name[0] == "_" and name[:2] != "__"}
    assert "_get_dtype_plan" in private and private - listed == set()


def test_no_subclass_overrides_a_private_method_of_a_library():
    modules = pkgutil.walk_packages([str(SOURCE)], "qlora_dist.")
    loaded = [importlib.import_module(it.name) for it in modules if not it.name.endswith("__main__")]
    classes = {it for module in loaded for _, it in inspect.getmembers(module, inspect.isclass)}
    overridden = [
        (ours.__name__, name)
        for ours in classes
        for theirs in ours.__mro__
        for name, member in vars(ours).items()
        if ours.__module__.startswith("qlora_dist") and not theirs.__module__.startswith("qlora_dist")
        if name in vars(theirs) and name[0] == "_" and name[:2] != "__"
        if inspect.isfunction(member) and member.__module__.startswith("qlora_dist")
    ]
    assert len(classes) > 100 and overridden == []
