- id: dotwise-lint
  name: dotwise lint
  description: Find the calls of tl.dot that run in TF32 unasked.
  entry: dotwise lint --force-exclude
  language: python
  types: [python]
  require_serial: true
