# Implements `Kino.Render` for Rexla's reports. No other file calls Kino.
#
# Kino is optional, and `defimpl` needs the protocol at compile time. Mix does not compile a Hex
# dependency again when another is compiled after it, so a `defimpl` behind `Code.ensure_loaded?/1`
# would be lost for good whenever Rexla is built first. These modules are what `defimpl` defines,
# written out so that they are the same with and without Kino.
for struct <- [Rexla.Doctor.Table, Rexla.Explanation, Rexla.MemoryMap, Rexla.Profile] do
  defmodule Module.concat(Kino.Render, struct) do
    @moduledoc false

    @compile {:no_warn_undefined, [Kino.HTML, Kino.Render]}
    @dialyzer {:no_unknown, to_livebook: 1}

    # Protocol consolidation finds implementations by this attribute.
    Module.register_attribute(__MODULE__, :__impl__, persist: true)
    @__impl__ [protocol: Kino.Render, for: struct]

    @spec __impl__(:protocol | :for) :: module()
    def __impl__(key), do: Keyword.fetch!(@__impl__, key)

    @spec to_livebook(struct()) :: map()
    def to_livebook(value),
      do: value |> Rexla.Kino.html() |> Kino.HTML.new() |> Kino.Render.to_livebook()
  end
end
