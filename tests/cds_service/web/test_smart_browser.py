"""The SMART app in a browser, from an order to a saved RiskAssessment, with third-party servers."""

import threading
from html import escape
from urllib.parse import urlencode

import requests
from werkzeug import Response
from werkzeug.serving import make_server
from werkzeug.utils import redirect

from cds_service.demo.ici_patients import make_lung_cancer_patient
from immune_cds_core.formatting import format_percent
from tests.browser import assert_accessible, open_chromium_page, run_authorization_server
from tests.clients import HOOK_PATH, CdsClient, build_order_sign_request, write_config
from tests.servers import FHIR_JSON, find_free_port, run_mock_fhir_server, run_real_fhir_server
from tests.serving import NOW, get_assessments, run_server_process
from tests.smart import SmartEhr, create_smart_app

MARKUP = "<img src=x onerror=alert(1)><i>"


def test_an_order_gives_a_card_whose_app_saves_a_risk_assessment(tmp_path):
    patient = make_lung_cancer_patient(NOW)
    patient.patient["name"] = [{"given": [MARKUP], "family": "Simulated"}]
    patient.add_observation("albumin", 1, valueString=f"{MARKUP}lysed")
    user = {"resourceType": "Practitioner", "id": "anna"}
    with (
        open_chromium_page() as page,
        run_mock_fhir_server() as ehr,
        run_real_fhir_server(tmp_path, base_url=ehr.url) as fhir,
    ):
        fhir.load([user, *patient.resources])
        grant = {"patient": patient.id, "access_token": fhir.token}
        # A different site from the app's, so that the frame receives no cookies.
        frame_origin = ehr.origin.replace("127.0.0.1", "localhost")
        port = find_free_port()
        caller = CdsClient(
            tmp_path, fhir_servers=[ehr.url], **{"smart.save": True, "smart.frame_ancestors": [frame_origin]}
        )
        config = write_config(tmp_path, caller, public_url=f"http://127.0.0.1:{port}")
        with (
            run_authorization_server({"fhirUser": "Practitioner/anna"}, grant) as oauth,
            run_server_process(
                tmp_path, "serve", "--config", config, "--port", port, "--as-of", NOW.isoformat()
            ) as cds,
        ):
            ehr.add_route("^/fhir/", lambda request: _proxy_request(request, fhir))
            endpoints = {"authorization_endpoint": f"{oauth}/authorize", "token_endpoint": f"{oauth}/token"}
            ehr.add_route("smart-configuration", endpoints | {"issuer": oauth})
            hook_request = build_order_sign_request(patient, ehr, without="all") | {
                "fhirAuthorization": {"access_token": fhir.token}
            }
            headers = caller.build_headers(HOOK_PATH, aud=cds.url + HOOK_PATH)
            cds_cards = requests.post(
                cds.url + HOOK_PATH, json=hook_request, headers=headers, timeout=60
            ).json()["cards"]
            link = cds_cards[0]["links"][0]
            risk = get_assessments(cds_cards[0])["ici-death-1y"]["probability"]
            launch_url = f"{link['url']}?{urlencode({'iss': ehr.url, 'launch': link['appContext']})}"
            anchor = f'<a href="{escape(launch_url)}" target="app">{link["label"]}</a>'
            html = f'{anchor}<iframe name="app" width="380">'
            ehr.add_route("^/screen", Response(html, mimetype="text/html"))
            requested_urls = []
            page.on("request", lambda request: requested_urls.append(request.url))

            page.goto(f"{frame_origin}/screen")
            page.click("a")
            app = page.frame_locator("iframe")
            app.get_by_role("heading", name=f"Survival at one year: {format_percent(1 - risk)}").wait_for()
            assert not page.context.cookies()
            assert MARKUP in app.locator("header").inner_text()
            assert f"{MARKUP}lysed" in app.locator("main").inner_text()
            assert app.locator("img, i").count() == 0
            assert_accessible(page, page.frame("app"))
            session_handle = app.locator("[name=session]").first.input_value()
            app.get_by_label("Save to the chart: Death").press("Enter")
            app.get_by_text("Saved to the chart.").wait_for()

            app.get_by_text("What if…").click()
            app.get_by_role("textbox", name="Neutrophil-to-lymphocyte").press_sequentially("2,5")
            app.get_by_role("button", name="Show the hypothetical").click()
            assert "ratio 2.5 (charted: 7.4)" in app.locator(".supposed").inner_text()

            # Back returns to the page of the save, and does not save again.
            page.evaluate("history.back()")
            app.locator(".badge", has_text="Saved to the chart").wait_for()
            assert app.locator(".supposed, .done").count() == 0

            # The frame prints itself, and not the EHR's window.
            page.frame("app").evaluate("addEventListener('beforeprint', () => document.title = 'printed')")
            app.get_by_role("button", name="Print").click()
            assert page.frame("app").title() == "printed"

            [entry] = fhir.send("GET", "RiskAssessment").json()["entry"]
            assert entry["resource"]["subject"] == {"reference": f"Patient/{patient.id}"}
            assert entry["resource"]["prediction"][0]["probabilityDecimal"] == round(100 * risk, 1)
            for secret in (fhir.token, session_handle):
                assert secret not in " ".join(requested_urls) + cds.log.read_text()

            # The same page, from an origin that is not listed.
            page.goto(f"{ehr.origin}/screen")
            with page.expect_console_message(lambda line: "frame-ancestors" in line.text):
                page.click("a")


def test_over_https_a_cross_site_frame_is_bound_by_a_partitioned_cookie(tmp_path):
    with open_chromium_page() as page, run_mock_fhir_server() as mock:
        ehr = SmartEhr(mock, make_lung_cancer_patient(NOW))
        frame_origin = mock.origin.replace("127.0.0.1", "localhost")
        port = find_free_port()
        public_url = f"https://127.0.0.1:{port}"
        app = create_smart_app(tmp_path, ehr.url, {"frame_ancestors": (frame_origin,)}, public_url=public_url)
        server = make_server("127.0.0.1", port, app, threaded=True, ssl_context="adhoc")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def authorize(request):
            ehr.authorization_query = request.args
            return redirect(f"{public_url}/smart/callback?code=xyz&state={request.args['state']}")

        mock.add_route("^/authorize", authorize)
        mock.add_route(
            "^/screen",
            Response(
                f'<iframe src="{public_url}/smart/launch?iss={ehr.url}"></iframe>', mimetype="text/html"
            ),
        )
        try:
            page.goto(f"{frame_origin}/screen")
            page.frame_locator("iframe").get_by_text("Walter Simulated").wait_for()
            [cookie] = page.context.cookies()
            assert cookie["partitionKey"] == "http://localhost"
            page.context.clear_cookies()
            page.frame_locator("iframe").get_by_role("button", name="Show the hypothetical").click()
            page.frame_locator("iframe").get_by_text("This session has ended").wait_for()
        finally:
            server.shutdown()


def _proxy_request(request, fhir):
    """Forward `request` to the real FHIR server and return its response.

    That server has no SMART configuration, so the mock acts as a reverse proxy that adds one.
    """
    headers = {name: value for name, value in request.headers if name in ("Authorization", "Content-Type")}
    url = fhir.url + request.full_path.removeprefix("/fhir")
    response = requests.request(request.method, url, data=request.data, headers=headers, timeout=60)
    return Response(response.content, response.status_code, mimetype=FHIR_JSON)
