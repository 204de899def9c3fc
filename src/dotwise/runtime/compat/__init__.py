"""Every private name of PyTorch's that dotwise uses, in one module for each feature that rests on them.

A name that a release of PyTorch lacks costs that feature alone, with one warning. `feature.py` says how.

These names are patched when the drop-in or `assign` first installs a hook:

- `torch.library._impls` loses our hooks, so that other libraries can register over them.
- `torch.utils.checkpoint._CheckpointFrame.__init__` and `CheckpointFunction.forward` are wrapped, so that a
  checkpoint's second run gets the precision of its first.
- `torch.compiler.config.cache_key_tag` gets the drop-in's state, and Inductor's `PersistentCache.lookup` is
  wrapped, so that graphs and timings that were cached under different states stay apart.
- `torch._inductor.select_algorithm.add_preprocessing_fn` gets a filter, so that `max-autotune` keeps a call
  that dotwise takes.

These are patched when a feature first needs them:

- The first `assign` switches `torch._dynamo.config.skip_nnmodule_hook_guards` off for good, so that compiled
  code notices new module hooks. It also wraps `torch.autocast.__enter__`, so that an assigned module keeps
  float32 inside its own autocast block.
- Once a compiled function holds a precision, `torch._dynamo.callback_handler` gets a callback, so that a
  compilation that fails leaves no precision in force.
- Once float32's accuracy is named, Inductor's `CachingAutotuner.run` and
  `StaticTritonCompileResult.can_statically_launch` are wrapped, and so are Triton's `CompiledKernel.run`,
  `TritonSemantic.dot`, `Autotuner.cache` and `Autotuner.check_disk_cache`. Each launch then picks a Triton
  kernel, or its copy whose dots have float32's accuracy.
- Once attention is taken, `flex_attention._apply_kernel_options` and Inductor's three templates for it are
  wrapped, so that FlexAttention gets `tl_dot` and our tiles.
- For the length of a prediction, `torch.autocast`, the recurrent functions of `torch._VF`, FlexAttention's
  operator and Triton's launches are wrapped.
"""
