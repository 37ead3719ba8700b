version: "2"

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - copyloopvar
    - depguard
    - errorlint
    - forbidigo
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
  settings:
    depguard:
      rules:
        engine:
          # What the engine links is loaded into other people's processes.
          files:
            - "**/provider/**"
            - "**/framing/**"
            - "**/kmodshim/**"
            - "**/qp/**"
            - "**/shmbind/**"
            - "**/tcpbind/**"
            - "**/verbs/**"
            - "!$test"
          deny:
            - pkg: net/http
              desc: the engine's imports stay few
            - pkg: github.com/spf13
              desc: the engine has no command line
    forbidigo:
      analyze-types: true
      forbid:
        - pattern: ^testing\.((T|B|F|TB|common)\.Skip(f|Now)?|Short)$
          msg: use testenv.Skip, which fails in CI
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,testing.TB"
        - name: error-naming
        - name: error-return
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: file-length-limit
          arguments:
            - max: 500
  exclusions:
    presets:
      - std-error-handling # Close, Flush, and printing to a terminal

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
