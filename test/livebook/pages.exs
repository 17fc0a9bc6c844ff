defmodule Rexla.Pages do
  @moduledoc false
  # Reads the links, headings and examples of the Markdown pages.

  @root Path.expand("../..", __DIR__)

  def all, do: Enum.sort(Enum.flat_map(~w(*.md docs/**/*.md notebooks/*), &Path.wildcard/1))

  @doc "Each link within the project, as a path and an anchor. Either may be empty."
  def links(text) do
    for [_, path, anchor] <- Regex.scan(~r/\]\(([\w.\/-]*)#?([\w-]*)\)/, prose(text)),
        do: {path, anchor}
  end

  def has?(page, ""), do: File.exists?(page)
  def has?(page, anchor), do: File.exists?(page) and anchor in anchors(File.read!(page))

  @doc "The first block of Elixir after a heading."
  def example(page, heading) do
    pattern = ~r/^#+ #{Regex.escape(heading)}\n.*?^```elixir\n(.*?)^```/ms
    [_, code] = Regex.run(pattern, File.read!(Path.join(@root, page)))
    code
  end

  # GitHub and ExDoc make different anchors of a heading with an apostrophe, so it has none here.
  defp anchors(text) do
    for [_, heading] <- Regex.scan(~r/^#+ ([^'\n]*)$/m, prose(text)) do
      heading |> String.downcase() |> String.replace(~r/[^\w -]/, "") |> String.replace(" ", "-")
    end
  end

  defp prose(text), do: String.replace(text, ~r/^```.*?^```/ms, "")
end
