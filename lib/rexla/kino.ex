defmodule Rexla.Kino do
  @moduledoc false
  # The page that Livebook shows for each of Rexla's reports.

  alias Rexla.Kino.{Diagram, Doctor, HTML, Memory, Profile}

  @spec html(struct()) :: String.t()
  def html(value), do: value |> view() |> HTML.page()

  defp view(%Rexla.Doctor.Table{report: report}), do: Doctor.view(report)
  defp view(%Rexla.Explanation{} = explanation), do: Diagram.view(explanation)
  defp view(%Rexla.MemoryMap{} = map), do: Memory.view(map)
  defp view(%Rexla.Profile{} = profile), do: Profile.view(profile)
end
