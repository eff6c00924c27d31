version: v2
lint:
  use: [STANDARD]
breaking:
  use: [FILE]
  # It joins two processes of one installation.
  ignore: [kvrelay/v1/control.proto]
