# The deb and the rpm. pack.sh gives this to nfpm, in a tree that it has laid out.
name: tcpverbs
version: ${VERSION}
arch: ${ARCH}
maintainer: The tcpverbs authors
homepage: https://github.com/tcpverbs/tcpverbs
license: MIT
section: net
priority: optional
description: |-
  RDMA verbs over the kernel's TCP
  Runs unmodified libibverbs and librdmacm programs on machines with no RDMA
  card. It needs no kernel module, daemon or root, and changes nothing for
  programs that are not started with "tcpverbs run".

# The libraries go in a folder that the loader does not search, so the system's libibverbs stays in charge.
contents:
  - {src: bin/*, dst: /usr/bin/}
  - {src: lib/tcpverbs, dst: /usr/lib/tcpverbs, type: tree}
  - {src: share/tcpverbs, dst: /usr/share/tcpverbs, type: tree}
  - {src: share/doc/tcpverbs, dst: /usr/share/doc/tcpverbs, type: tree}
  - {src: share/man/man1/*, dst: /usr/share/man/man1/}
  - {src: share/bash-completion/completions/*, dst: /usr/share/bash-completion/completions/}
  - {src: share/fish/vendor_completions.d/*, dst: /usr/share/fish/vendor_completions.d/}
  - {src: share/zsh/site-functions/*, dst: /usr/share/zsh/vendor-completions/, packager: deb}
  - {src: share/zsh/site-functions/*, dst: /usr/share/zsh/site-functions/, packager: rpm}

overrides:
  deb:
    depends: [libc6 (>= 2.28)]
    suggests: [ibverbs-utils, rdmacm-utils, perftest]
  rpm:
    depends: [glibc >= 2.28]
    suggests: [libibverbs-utils, librdmacm-utils, perftest]

rpm:
  buildhost: localhost # not the builder's name
