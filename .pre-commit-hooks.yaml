- id: dotwise-check
  name: dotwise lint
  description: Find the calls of tl.dot that run in TF32 unasked. It installs nothing, and needs Python 3.11.
  entry: scripts/lint --force-exclude
  language: script
  types_or: [python, jupyter]
  require_serial: true
- id: dotwise-lint
  name: dotwise lint
  description: The same in an environment of its own, with PyTorch, where it can fix too.
  entry: dotwise lint --force-exclude
  language: python
  types_or: [python, jupyter]
  require_serial: true
