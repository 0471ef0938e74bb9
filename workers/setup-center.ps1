<#
.SYNOPSIS
Prepares the center: opens its ports in the firewall, and removes the rules that block it.
#>
[CmdletBinding(SupportsShouldProcess)]
param()

$ErrorActionPreference = 'Stop'

if (-not $WhatIfPreference) {
    net session | Out-Null
    if ($LASTEXITCODE -ne 0) { throw 'Open PowerShell with "Run as administrator", and run this again.' }
}

if ($PSCmdlet.ShouldProcess('ports 6390 to 6399', 'Open to the local network')) {
    Remove-NetFirewallRule -Name 'add-package-redis' -ErrorAction SilentlyContinue
    New-NetFirewallRule -Name 'add-package-redis' -DisplayName 'add_package (Redis and pairing)' `
        -Direction Inbound -Protocol TCP -LocalPort '6390-6399' -RemoteAddress LocalSubnet `
        -Profile Any -Action Allow | Out-Null
}

if ($PSCmdlet.ShouldProcess('mDNS, by which the other computers find this one', 'Open to the local network')) {
    Remove-NetFirewallRule -Name 'add-package-mdns' -ErrorAction SilentlyContinue
    New-NetFirewallRule -Name 'add-package-mdns' -DisplayName 'add_package (mDNS)' `
        -Direction Inbound -Protocol UDP -LocalPort 5353 -RemoteAddress LocalSubnet `
        -Profile Any -Action Allow | Out-Null
}

# A Block rule beats every Allow rule. Those that a prompt has made are removed. Others may be
# someone's intention, and are only named.
if ($PSCmdlet.ShouldProcess('Block rules that a cancelled prompt has left for Python or Redis', 'Remove')) {
    $ours = '\\(python[\d.]*w?|redis-server|valkey-server|memurai)\.exe$'
    foreach ($filter in @(Get-NetFirewallApplicationFilter | Where-Object { $_.Program -match $ours })) {
        $rule = $filter | Get-NetFirewallRule
        if ($rule.Action -ne 'Block' -or $rule.Direction -ne 'Inbound' -or $rule.Enabled -ne 'True') { continue }
        if ($rule.Name -like '*Query User*') {
            $rule | Remove-NetFirewallRule
            Write-Host "Removed a rule that blocked $($filter.Program)."
        } else {
            Write-Warning "The rule '$($rule.DisplayName)' blocks $($filter.Program). If the center runs that program, disable the rule in wf.msc."
        }
    }
}

Write-Host 'Now run: add-package invite (or, over SSH, add-package up with the hosts)'
