# Nx's macros are listed here because `import_deps` needs Nx to come from Hex.
[
  inputs: ["{mix,.formatter}.exs", "{bench,config,examples,lib,mix,scripts,test}/**/*.{ex,exs}"],
  locals_without_parens: [
    defn: 2,
    defnp: 2,
    deftransform: 2,
    deftransformp: 2,
    while: 3,
    while: 4
  ]
]
