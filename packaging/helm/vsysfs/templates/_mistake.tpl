{{/*
Prints a line for each place where `value` breaks `schema`, which is a part of the JSON Schema `root`.
`path` names the value in those lines.

Helm applies values.schema.json only to values, and a policy from --set-file is just text to it. So the chart
checks the policy itself, before an upgrade replaces the one that works.
*/}}
{{- define "vsysfs.mistake" -}}
{{- $value := .value }}
{{- $schema := .schema }}
{{- $here := pick . "value" "root" "path" }}
{{- $refusal := printf "%s: %s is not allowed\n" .path (toJson $value) }}
{{- $types := dict "map" "object" "slice" "array" "string" "string" "bool" "boolean" "invalid" "null" }}
{{- $type := get $types (kindOf $value) | default "number" }}
{{- $allowed := $schema.type | default $type | toStrings | join " " | replace "integer" "number" }}

{{- if hasKey $schema "$ref" }}
  {{- include "vsysfs.mistake" (set $here "schema" (get .root.definitions (base (get $schema "$ref")))) }}
{{- else if $schema.allOf }}
  {{- range $schema.allOf }}{{ include "vsysfs.mistake" (set $here "schema" .) }}{{ end }}
{{- else if $schema.anyOf }}
  {{- $found := list }}
  {{- range $schema.anyOf }}
    {{- $found = append $found (include "vsysfs.mistake" (set $here "schema" .)) }}
  {{- end }}
  {{- /* The form that the user meant is the one whose mistake lies further in. */}}
  {{- if not (has "" $found) }}{{ without $found $refusal | first | default $refusal }}{{ end }}
{{- else if not (contains $type $allowed) }}
  {{- $refusal }}
{{- else if $schema.enum }}
  {{- if not (has (toString $value) (toStrings $schema.enum)) }}{{ $refusal }}{{ end }}
{{- else if and $schema.pattern (eq $type "string") }}
  {{- if not (regexMatch $schema.pattern (trim $value)) }}{{ $refusal }}{{ end }}
{{- else if and $schema.items (eq $type "array") }}
  {{- range $index, $item := $value }}
    {{- $path := printf "%s[%d]" $.path $index }}
    {{- include "vsysfs.mistake" (dict "value" $item "schema" $schema.items "root" $.root "path" $path) }}
  {{- end }}
{{- else if eq $type "object" }}
  {{- $known := $schema.properties | default dict }}
  {{- range $key, $item := $value }}
    {{- $path := printf "%s.%s" $.path $key }}
    {{- with get $known $key | default $schema.additionalProperties }}
      {{- include "vsysfs.mistake" (dict "value" $item "schema" . "root" $.root "path" $path) }}
    {{- else }}
      {{- printf "%s: unknown key; allowed: %s\n" $path (keys $known | sortAlpha | join ", ") }}
    {{- end }}
  {{- end }}
  {{- range $schema.required }}
    {{- if not (hasKey $value .) }}{{ printf "%s.%s: is missing\n" $.path . }}{{ end }}
  {{- end }}
{{- end }}
{{- end }}
