# Kino is optional. The views only make HTML, and this is all that knows Kino.
if Code.ensure_loaded?(Kino.Render) do
  defimpl Kino.Render,
    for: [Rexla.Doctor.Table, Rexla.Explanation, Rexla.MemoryMap, Rexla.Profile] do
    def to_livebook(value),
      do: value |> Rexla.Kino.html() |> Kino.HTML.new() |> Kino.Render.to_livebook()
  end
end

defmodule Rexla.Kino do
  @moduledoc false
  # The page that Livebook shows for each of Rexla's reports.

  alias Rexla.Kino.{Diagram, Doctor, HTML, Memory, Profile}

  @kino? Code.ensure_loaded?(Kino.Render)

  @spec html(struct()) :: String.t()
  def html(value), do: value |> view() |> HTML.page()

  # Mix notices a new dependency by itself, but not an application that appears on `ERL_LIBS`.
  @spec __mix_recompile__?() :: boolean()
  def __mix_recompile__?, do: Code.ensure_loaded?(Kino.Render) != @kino?

  defp view(%Rexla.Doctor.Table{report: report}), do: Doctor.view(report)
  defp view(%Rexla.Explanation{} = explanation), do: Diagram.view(explanation)
  defp view(%Rexla.MemoryMap{} = map), do: Memory.view(map)
  defp view(%Rexla.Profile{} = profile), do: Profile.view(profile)
end
