<View style="display: flex; flex-wrap: wrap; gap: 12px">
  <View style="flex: 0 0 170px">
    <Header value="Is this tongue tooth-marked?" size="5"/>
    <Choices name="label" toName="image" choice="single-radio" required="true" requiredMessage="Choose an answer first: press 1, 2 or 4. If you can't tell, click Skip.">
      <Choice value="Tooth-marked" hotkey="1"/>
      <Choice value="Not tooth-marked" hotkey="2"/>
      <Choice value="Unusable photo" hotkey="4"/>
    </Choices>
    <RectangleLabels name="marks" toName="image" canRotate="false" strokeWidth="2" opacity="0.05">
      <Label value="Tooth mark" background="#00b8d9" hotkey="3"/>
    </RectangleLabels>
    <Text name="instructions" value="Press 1, 2 or 4 only if the ticked answer is missing or wrong, then Ctrl+Enter. Can't tell? Skip. Boxes are optional."/>
  </View>
  <!-- The editor sizes the photo before its toolbar appears, so room is left for that. -->
  <View style="flex: 1 1 280px; min-width: 0; container-type: inline-size">
    <Image name="image" value="$image" zoom="true" zoomControl="true" maxWidth="calc(100cqw - 48px)" maxHeight="calc(100vh - 175px)"/>
  </View>
</View>
