"""A plugin that lets vLLM's official wheel run on a CPU. It changes nothing that poold relies on."""


def patch():
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
    from vllm.model_executor.layers import utils
    from vllm.v1.worker.gpu.sample import gumbel

    def with_boolean_mask(method, position):
        def call(*args):
            mask = args[position]
            return method(*args[:position], TensorHandle(mask.data.astype(bool), mask.dtype), *args[position + 1 :])

        return call

    # Triton's interpreter refuses the masks of the grammar kernel, so a forced tool call would kill the engine.
    InterpreterBuilder.create_masked_load = with_boolean_mask(InterpreterBuilder.create_masked_load, 2)
    InterpreterBuilder.create_masked_store = with_boolean_mask(InterpreterBuilder.create_masked_store, 3)

    # Only the CPU path drops its weights after packing them, and the reload after level 2 then refuses the model.
    dispatch = utils.dispatch_cpu_unquantized_gemm
    utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: dispatch(layer, False)

    # The interpreter runs the sampler's blocks one by one, and takes over half of each step with small ones.
    code = gumbel.gumbel_sample.__code__
    gumbel.gumbel_sample.__code__ = code.replace(co_consts=tuple({1024: 65536}.get(it, it) for it in code.co_consts))
